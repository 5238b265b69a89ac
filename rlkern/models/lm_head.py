"""Finds a causal LM's head by probing its forward pass.

Config names are not enough: the same one multiplies in one architecture and divides in another.
So the head is made to return known logits, and what the model does to them is read off its output.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlkern.head.checks import is_sharded
from rlkern.models.patching import current_forward, replaced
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
        return transformed(logits, self.logit_scale, self.softcap)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.transform(self.linear(hidden).float())


def transformed(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    logits = logits if scale == 1 else logits * scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def unsupported(model: nn.Module, reason: str) -> InputError:
    return InputError(f"{type(model).__name__} is not supported: {reason}")


def plain_linears(head: Any, *, cast_only: bool = False) -> list[nn.Linear]:
    """The linear layers, one of which is the whole head; none if the head is anything else.

    `cast_only` vouches that a `forward` set on the layer itself does no more than cast.
    """
    wrapped = hasattr(head, "modules_to_save")  # PEFT runs the original or a trained copy
    linears = [head.original_module, *head.modules_to_save.values()] if wrapped else [head]

    def plain(module: Any) -> bool:
        bound = getattr(current_forward(module), "__func__", None)
        forward = getattr(type(module), "forward", None) if cast_only else bound
        if forward is not nn.Linear.forward:
            return False
        return type(module.weight) in (Tensor, nn.Parameter) or is_sharded(module.weight)

    return linears if all(map(plain, linears)) else []


def _active(head: Any) -> nn.Linear:
    """The one of `plain_linears` that runs."""
    if not hasattr(head, "modules_to_save"):
        return head
    names = [] if head.disable_adapters else head.active_adapters
    copies = [head.modules_to_save[name] for name in names if name in head.modules_to_save]
    return copies[0] if copies else head.original_module


def stand_in(values: Tensor, linear: nn.Linear, hidden: Tensor) -> Tensor:
    """`values`, a scalar or one a token of the vocabulary, as the logits of one position."""
    logits = values.expand(len(hidden), *[1] * (hidden.dim() - 2), linear.out_features).clone()
    if not is_sharded(hidden):
        return logits
    return type(hidden).from_local(logits, hidden.device_mesh)  # type: ignore[attr-defined]


def output_logits(output: Any) -> Tensor:
    logits = output.logits if hasattr(output, "logits") else output[0]
    return logits.full_tensor() if is_sharded(logits) else logits


def probe(
    linears: list[nn.Linear], run: Callable[[], Any]
) -> tuple[float, float | None, Tensor] | str:
    """The logit scale, the softcap and the head's input in `run()`; or why there are none."""
    if not linears:
        return "its head is not one plain linear layer"
    # Tiny logits show the scale and huge ones the softcap. All are exact in 16 bits, but their
    # products are not, so a transform that is applied with less precision shows as a mismatch.
    known = [2.0**-14, 49152.0, *((-1.25, 1.5)[i % 2] * 2.0**i for i in range(-10, 13))]
    device = linears[0].weight.device
    ramp = torch.tensor(known, device="cpu")[
        torch.arange(linears[0].out_features, device="cpu") % len(known)
    ]
    seen: list[Tensor] = []

    def forward(linear: nn.Linear, hidden: Tensor) -> Tensor:
        seen.append(hidden)
        torch.set_grad_enabled(True)  # shows any trainable tensor that is applied afterwards
        return stand_in(ramp.to(hidden.device), linear, hidden)

    devices = [device] if device.type == "cuda" else []
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices):
        try:
            with replaced(linears, forward):
                logits = output_logits(run())
        except (RuntimeError, ValueError, IndexError) as error:
            if not seen:
                raise
            return f"it cannot do without its logits ({error})"
    if len(seen) != 1 or seen[0].dim() != 3:
        return "it does not call its head once, on [B, L, H]"
    if logits.shape[1:] == (1, len(ramp)) and len(ramp) > 1 and not logits.requires_grad:
        logits = logits.float().cpu()
        scale, top = logits[0, 0, 0].item() / known[0], logits[0, 0, 1].item()
        softcap = top if top < 0.5 * scale * known[1] else None
        if scale > 0 and torch.allclose(logits, transformed(ramp, scale, softcap), rtol=1e-5):
            return scale, softcap, seen[0]
    return "it changes its logits by more than a scale and a softcap"


@torch.no_grad()
def find_head(model: Any) -> Head:
    """Raises unless the logits are `Head.logits` of the base model's last hidden state."""
    linears = plain_linears(model.get_output_embeddings())
    inputs = {"input_ids": torch.arange(3, device=model.device)[None], "use_cache": False}
    found = probe(linears, lambda: model(**inputs))
    if isinstance(found, str):
        raise unsupported(model, found)
    scale, softcap, seen = found
    hidden = getattr(model.base_model(**inputs), "last_hidden_state", seen[:0])
    if not (
        seen.shape == hidden.shape and torch.allclose(seen.float(), hidden.float(), 1e-3, 1e-5)
    ):
        raise unsupported(model, "it changes the hidden states before its head")
    return Head(_active(model.get_output_embeddings()), scale, softcap)
