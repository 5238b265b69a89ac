"""Next-token scores from a transformers causal LM, with the head fused into its own forward pass.

The model runs whole, so wrappers, adapters, extra layers and auxiliary losses all behave as
usual. Only the head's linear layer is replaced, by one that scores and returns stand-in logits.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rlkern.head.checks import IGNORE_INDEX, check_tensor, check_unsynced, is_sharded, mask_faults
from rlkern.models.lm_head import output_logits, plain_linears, probe, stand_in, unsupported
from rlkern.models.patching import replaced
from rlkern.ops import linear_logprobs, token_logprobs
from rlkern.options import InputError

_PROBED: WeakKeyDictionary[nn.Module, tuple[float, float | None] | str] = WeakKeyDictionary()
Scores = tuple[Tensor | None, ...]


class ModelScores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor | None
    aux_loss: Tensor | None  # a mixture of experts' balancing loss, with output_router_logits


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
        return tuple(score if score is None else score.detach().clone() for score in scores)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        ctx.passed.append(grads)
        return None, ctx.zeros, None


def _transform(
    model: Any, linears: list[nn.Linear], run: Callable[[], Any]
) -> tuple[float, float | None] | None:
    """The head's scale and softcap, probed once for each head. None if it cannot be fused."""
    head = model.get_output_embeddings()
    key = model if head is None else head
    if key not in _PROBED:
        if any(hasattr(p, "ds_id") or hasattr(p, "_fsdp_flattened") for p in key.parameters()):
            raise unsupported(model, "its head is sharded by DeepSpeed ZeRO-3 or FSDP1; use FSDP2")
        found = probe(linears, run)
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
    from_logits: Callable[[Tensor], Scores],
    *,
    cast_only: bool = False,
) -> tuple[Scores, Any]:
    """Returns the scores and the output of `run()`, which is a forward pass of `model`.

    `from_hidden(hidden, weight, bias=, logit_scale=, softcap=)` scores inside the head's call.
    """
    linears = plain_linears(model.get_output_embeddings(), cast_only=cast_only)
    transform = _transform(model, linears, run)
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
        return _Receive.apply(passed, logits, scores), output
    weight: Any = getattr(model.get_output_embeddings(), "weight", None)
    if is_sharded(weight) and logits.shape[-1] == len(weight.to_local()) < len(weight):
        raise unsupported(model, "its logits are one rank's shard; give its head a DTensor output")
    return from_logits(logits), output


def _unwrapped(model: Any) -> Any:
    if isinstance(model, nn.DataParallel):
        raise unsupported(model, "use DistributedDataParallel")
    while not hasattr(model, "get_output_embeddings"):
        if not hasattr(model, "module"):
            raise TypeError(f"model must be a transformers causal LM, not {type(model).__name__}")
        model = model.module
    if getattr(model.config, "is_encoder_decoder", False):
        raise unsupported(model, "it is an encoder-decoder, not a causal LM")
    return model


def _flags(name: str, flags: Tensor, ids: Tensor, *widths: int) -> Tensor:
    check_tensor(name, flags, *((len(ids), width) for width in widths), device=ids.device)
    check_unsynced(mask_faults(name, flags))
    return flags.bool()


def model_logprobs(
    model: Any,
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None = None,
    mask: Tensor | None = None,
    entropy: bool = False,
    temperature: float = 1.0,
    memory_budget: int | None = None,
    backend: str = "auto",
    **model_inputs: Any,
) -> ModelScores:
    """log p(input_ids[:, t + 1] | the tokens before it), [B, L - 1], and 0 where not scored.

    `mask` chooses the tokens to score: [B, L] like `input_ids`, or [B, L - 1] like the result.
    Padding and each row's first token are never scored. `model_inputs` go to the model. A head that
    cannot be fused is scored from the model's own logits, with one warning.
    """
    inner = _unwrapped(model)
    check_tensor("input_ids", input_ids, kind="integer")
    if input_ids.dim() != 2 or input_ids.shape[1] == 0:
        raise InputError(f"input_ids must have shape [B, L], not {list(input_ids.shape)}")
    for name in ("labels", "logits_to_keep", "past_key_values", "cache", "use_cache"):
        if (value := model_inputs.pop(name, None)) is not None and value is not False:
            raise InputError(f"{name} cannot be passed to model_logprobs")
    length, labels, order = input_ids.shape[1], input_ids.long(), None
    if mask is not None:
        wanted = _flags("mask", mask, input_ids, length, length - 1)
        labels = labels.where(
            nn.functional.pad(wanted, (length - wanted.shape[1], 0)), IGNORE_INDEX
        )
    if attention_mask is not None:
        real = _flags("attention_mask", attention_mask, input_ids, length)
        labels = labels.where(real & (real.cumsum(1) > 1), IGNORE_INDEX)
        if not any(isinstance(value, Tensor) for value in model_inputs.values()):
            # Padding on the right changes nothing in any causal model. On the left it can.
            order = real.int().argsort(dim=1, stable=True, descending=True)
            given = (input_ids, attention_mask, labels)
            input_ids, attention_mask, labels = (tensor.gather(1, order) for tensor in given)
        model_inputs["attention_mask"] = attention_mask

    # Every position is passed, the last with no target, so that no slice has to be copied.
    targets = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
    options: dict[str, Any] = {"entropy": entropy, "temperature": temperature, "backend": backend}

    def aligned(rows: Tensor) -> Tensor:
        """Prompt tuning puts positions of its own before the real ones."""
        return nn.functional.pad(
            targets.to(rows.device), (rows.shape[1] - length, 0), value=IGNORE_INDEX
        )

    def from_hidden(hidden: Tensor, weight: Tensor, **head: Any) -> Scores:
        return linear_logprobs(
            hidden, weight, aligned(hidden), memory_budget=memory_budget, **options, **head
        )

    def restored(scores: Tensor) -> Tensor:
        scores = scores[:, -length:-1].to(input_ids.device)
        if order is None:
            return scores
        return scores.new_zeros(order.shape).scatter(1, order[:, 1:], scores)[:, 1:]

    run = partial(model, input_ids=input_ids, use_cache=False, **model_inputs)
    scores, output = score_forward(
        inner, run, from_hidden, lambda z: token_logprobs(z, aligned(z), **options)
    )
    logprobs, entropies = (own if own is None else restored(own) for own in scores)
    assert logprobs is not None
    return ModelScores(logprobs, entropies, getattr(output, "aux_loss", None))
