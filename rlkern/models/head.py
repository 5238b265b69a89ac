"""Finds a causal LM's head by probing its forward pass.

Config names are not enough: the same one multiplies in one architecture and divides in another.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlkern.options import InputError


@dataclass(frozen=True)
class Head:
    linear: nn.Linear
    logit_scale: float = 1.0
    softcap: float | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that rlkern's losses take for this head."""
        return {"bias": self.linear.bias, "logit_scale": self.logit_scale, "softcap": self.softcap}

    def transform(self, logits: Tensor) -> Tensor:
        logits = logits if self.logit_scale == 1 else logits * self.logit_scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.transform(self.linear(hidden).float())


def unsupported(model: nn.Module, reason: str) -> InputError:
    return InputError(f"{type(model).__name__} is not supported: {reason}")


@torch.no_grad()
def find_head(model: Any) -> Head:
    """Raises unless the logits are `Head.logits` of the base model's last hidden state."""
    linear = model.get_output_embeddings()
    if type(linear) is not nn.Linear or model.base_model is model:
        raise unsupported(model, "its head is not one plain linear layer")
    # Known logits replace the head's own: tiny ones show the scale, and huge ones the softcap.
    ramp = torch.logspace(-4, 6, linear.out_features, device=linear.weight.device)
    ramp[1:-1:2] *= -1
    seen = []

    def replace(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        seen.append(args[0])
        return ramp.expand(output.shape).clone()

    ids = torch.arange(3, device=ramp.device)[None] % linear.out_features
    with linear.register_forward_hook(replace):
        logits = model(input_ids=ids, use_cache=False).logits[0, -1].float()
    hidden = model.base_model(input_ids=ids, use_cache=False).last_hidden_state
    same = len(seen) == 1 and seen[0].shape == hidden.shape
    if not (same and torch.allclose(seen[0].float(), hidden.float(), rtol=1e-3, atol=1e-5)):
        raise unsupported(model, "it changes the hidden states before its head")
    scale, top = float(f"{logits[0] / ramp[0]:.6g}"), logits[-1].item()
    head = Head(linear, scale, top if top < 0.5 * scale * ramp[-1] else None)
    if logits.shape != ramp.shape or not torch.allclose(logits, head.transform(ramp), rtol=1e-4):
        raise unsupported(model, "it changes its logits by more than a scale and a softcap")
    return head
