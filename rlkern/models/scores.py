"""Next-token scores from a transformers causal LM, with the head fused into its own forward pass.

The model runs whole, so wrappers, adapters, extra layers and auxiliary losses all behave as
usual. Only the head's linear layer is replaced, by one that scores and returns stand-in logits.
"""

import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rlkern.head.checks import is_sharded
from rlkern.models.lm_head import output_logits, plain_linears, probe, stand_in, unsupported
from rlkern.models.patching import replaced

_PROBED: WeakKeyDictionary[nn.Module, tuple[float, float | None] | str] = WeakKeyDictionary()
Scores = tuple[Tensor | None, ...]


class _Emit(torch.autograd.Function):
    """The scores' gradients travel beside the stand-in logits, in `passed`.

    FSDP and DDP hang their backward hooks on a module's output. Backward must therefore reach the
    head through that output, but values sent that way would be scaled, capped and rounded.
    """

    @staticmethod
    def forward(ctx: Any, passed: list[Scores], *scores: Tensor | None) -> Tensor:
        ctx.passed = passed
        return torch.zeros((), device=scores[0].device)  # type: ignore[union-attr]

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return None, *ctx.passed.pop()


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passed: list[Scores], logits: Tensor, scores: Scores) -> Scores:
        ctx.passed, ctx.zeros = passed, logits.new_zeros(()).expand(logits.shape)
        ctx.set_materialize_grads(False)
        received = tuple(score if score is None else score.detach() for score in scores)
        pairs = zip(received, scores, strict=True)
        ctx.mark_non_differentiable(*(a for a, b in pairs if b is not None and not b.requires_grad))
        return received

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        ctx.passed.append(grads)
        return None, ctx.zeros, None


def head_transform(
    model: Any, run: Callable[[], Any], cast_only: bool = False
) -> tuple[float, float | None] | None:
    """The head's scale and softcap, probed once for each head. None if it cannot be fused."""
    head = model.get_output_embeddings()
    key = model if head is None else head
    if key not in _PROBED:
        if any(hasattr(p, "ds_id") or hasattr(p, "_fsdp_flattened") for p in key.parameters()):
            raise unsupported(model, "its head is sharded by DeepSpeed ZeRO-3 or FSDP1; use FSDP2")
        found = probe(plain_linears(head, cast_only=cast_only), run)
        _PROBED[key] = found if isinstance(found, str) else found[:2]
        if isinstance(found, str):
            message = f"rlkern uses the full logits of {type(model).__name__}, because {found}"
            warnings.warn(message, stacklevel=2)
    result = _PROBED[key]
    return None if isinstance(result, str) else result


def score_forward(
    model: Any,
    run: Callable[[], Any],
    from_hidden: Callable[..., Scores],
    from_logits: Callable[[Tensor], Scores] | None,
    *,
    cast_only: bool = False,
    copied: bool = True,
) -> tuple[Scores, Any]:
    """Returns the scores and the output of `run()`, which is a forward pass of `model`.

    `from_hidden(hidden, weight, bias=, logit_scale=, softcap=)` scores inside the head's call.
    Unless `copied`, the scores share their memory with what it returned.
    """
    linears = plain_linears(model.get_output_embeddings(), cast_only=cast_only)
    transform = head_transform(model, run, cast_only)
    found: list[Scores] = []
    passed: list[Scores] = []

    @torch.compiler.disable
    def forward(linear: nn.Linear, hidden: Tensor) -> Tensor:
        assert transform
        head = {"bias": linear.bias, "logit_scale": transform[0], "softcap": transform[1]}
        found.append(from_hidden(hidden, linear.weight, **head))
        return stand_in(_Emit.apply(passed, *found[-1]), linear, hidden)

    with replaced(linears if transform else [], forward):
        output = run()
    logits = output_logits(output)
    if found:
        (scores,) = found
        scores = _Receive.apply(passed, logits, scores)
        return tuple(s.clone() if copied and s is not None else s for s in scores), output
    assert from_logits
    weight: Any = getattr(model.get_output_embeddings(), "weight", None)
    if is_sharded(weight) and logits.shape[-1] == len(weight.to_local()) < len(weight):
        raise unsupported(model, "its logits are one rank's shard; give its head a DTensor output")
    return from_logits(logits), output
