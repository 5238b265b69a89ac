"""Importing this makes verl's fused `torch` path use rlkern. Name it as `external_lib`.

verl replaces a model's forward pass with its body and the head's weight, which loses any bias,
scale or softcap. So the model's own forward pass is probed first, and rlkern applies what it finds.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPast
from verl.models.transformers import dense_common, monkey_patch
from verl.utils.experimental import torch_functional

from rlkern.integrations.verl import HEAD_OPTIONS, FusedLinearForPPO
from rlkern.models.lm_head import plain_linears, probe, unsupported
from rlkern.models.patching import replaced

if not hasattr(torch_functional, "FusedLinearForPPO"):
    raise ImportError(
        "rlkern's head was written for verl 0.9, and this verl has no FusedLinearForPPO"
    )

_verl_patch = monkey_patch.patch_forward_with_backends
_verl_forward = dense_common.forward_with_torch_backend
# verl patches the class, so a second model of it, such as the reference, has lost its own.
_FORWARDS: dict[type, Callable[..., Any]] = {}


class _BodyOutput(BaseModelOutputWithPast):
    def __getattr__(self, name: str) -> None:
        """Architectures pass on more fields of their own, such as `router_logits`."""


def _refusal(model: Any, reason: str) -> Exception:
    return unsupported(
        model, f"{reason}, which verl's fused path drops; set use_fused_kernels=False"
    )


def _transform(model: Any) -> dict[str, Any]:
    """The head's scale and softcap. No weight is read: at the start most ranks have none."""
    if "_rlkern_transform" not in vars(model):
        linears = plain_linears(getattr(model, "lm_head", None)) if hasattr(model, "model") else []
        if not linears:
            raise _refusal(model, "its head is not one plain linear layer named lm_head")
        forward, weight = _FORWARDS.get(type(model), type(model).forward), linears[0].weight
        hidden = torch.linspace(-1, 2, linears[0].in_features, dtype=weight.dtype)[None, None]
        ids = torch.zeros(1, 1, dtype=torch.long)
        with replaced([model.model], lambda *_, **__: _BodyOutput(hidden.clone())):
            found = probe(linears, lambda: forward(model, input_ids=ids, return_dict=True))
        if isinstance(found, str):
            raise _refusal(model, found)
        scale, softcap, seen = found
        if seen.is_meta or not torch.equal(seen.to(hidden), hidden):
            raise _refusal(model, "it changes the hidden states before its head")
        model._rlkern_transform = {"logit_scale": scale, "softcap": softcap}
    return model._rlkern_transform


@wraps(_verl_forward)
def _forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    transform = _transform(model)
    if not plain_linears(model.lm_head):  # LoRA is added after the probe
        raise _refusal(model, "its head is more than a linear layer")
    token = HEAD_OPTIONS.set({"bias": model.lm_head.bias, **transform})
    try:
        return _verl_forward(model, *args, **kwargs)
    finally:
        HEAD_OPTIONS.reset(token)


@wraps(_verl_patch)
def _patch(model: Any, *args: Any, **kwargs: Any) -> None:
    _FORWARDS.setdefault(type(model), type(model).forward)
    _verl_patch(model, *args, **kwargs)
    # The vision models that verl has forward passes for have plain heads.
    if type(model).forward is _forward:
        _transform(model)
    elif type(model).forward is dense_common.forward_with_triton_backend:
        scale, softcap = _transform(model).values()
        if scale != 1 or softcap or model.lm_head.bias is not None:
            reason = "verl's Triton head drops its bias, scale or softcap; set impl_backend=torch"
            raise unsupported(model, reason)


torch_functional.FusedLinearForPPO = FusedLinearForPPO
dense_common.forward_with_torch_backend = _forward
monkey_patch.patch_forward_with_backends = _patch
