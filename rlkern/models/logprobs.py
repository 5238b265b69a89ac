"""`model_logprobs` and `model_head`: a user's transformers model in their own training loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from rlkern.head.checks import IGNORE_INDEX, check_tensor, check_unsynced, mask_faults
from rlkern.models.lm_head import unsupported
from rlkern.models.padded_batch import BatchPass, batch_pass
from rlkern.models.scores import Scores, head_transform, score_forward
from rlkern.ops import linear_logprobs, token_logprobs
from rlkern.options import InputError


class ModelScores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor | None
    aux_loss: Tensor | None  # a mixture of experts' balancing loss, with output_router_logits


@dataclass(frozen=True)
class ModelHead:
    """What rlkern's losses take: `grpo_loss(*head, advantages, **head.options)`.

    It unpacks as its first four fields. Column t of a row stands for `input_ids[:, t + 1]`.
    """

    hidden: Tensor  # [B, L - 1, H]
    weight: Tensor
    targets: Tensor
    mask: Tensor
    options: dict[str, Any]  # the head's bias, logit scale and softcap
    aux_loss: Tensor | None

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.hidden, self.weight, self.targets, self.mask))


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


def _prepare(
    model: Any,
    ids: Tensor,
    attention_mask: Tensor | None,
    mask: Tensor | None,
    pack: bool,
    inputs: dict[str, Any],
) -> tuple[Any, BatchPass, Tensor]:
    """The model inside any wrapper, its pass, and which of tokens 1 to L - 1 are scored."""
    inner = _unwrapped(model)
    check_tensor("input_ids", ids, kind="integer")
    if ids.dim() != 2 or ids.shape[1] == 0:
        raise InputError(f"input_ids must have shape [B, L], not {list(ids.shape)}")
    for name in ("labels", "logits_to_keep", "past_key_values", "cache", "use_cache"):
        if (value := inputs.pop(name, None)) is not None and value is not False:
            raise InputError(f"{name} cannot be passed to the model here")
    length, real = ids.shape[1], None
    scored = ids.new_ones(len(ids), length - 1).bool()
    if mask is not None:
        wanted = _flags("mask", mask, ids, length, length - 1)
        scored &= wanted[:, 1:] if wanted.shape[1] == length else wanted
    if attention_mask is not None:
        real = _flags("attention_mask", attention_mask, ids, length)
        scored &= (real & (real.cumsum(1) > 1))[:, 1:]
    return inner, batch_pass(model, inner, ids, real, scored, pack, inputs), scored


def model_logprobs(
    model: Any,
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None = None,
    mask: Tensor | None = None,
    pack: bool = True,
    entropy: bool = False,
    temperature: float = 1.0,
    memory_budget: int | None = None,
    backend: str = "auto",
    **model_inputs: Any,
) -> ModelScores:
    """log p(input_ids[:, t + 1] | the tokens before it), [B, L - 1], and 0 where not scored.

    `mask` chooses the tokens to score: [B, L] like `input_ids`, or [B, L - 1] like the result.
    Padding and each row's first token are never scored. With `pack`, a model that passes a check
    runs no padding, and runs a prefix that rows share once. `model_inputs` go to the model. A head
    that cannot be fused is scored from the model's own logits, with one warning.
    """
    inner, batch, scored = _prepare(model, input_ids, attention_mask, mask, pack, model_inputs)
    targets = input_ids[:, 1:].long().where(scored, IGNORE_INDEX)
    options: dict[str, Any] = {"entropy": entropy, "temperature": temperature, "backend": backend}

    def from_hidden(hidden: Tensor, weight: Tensor, **head: Any) -> Scores:
        head |= {"memory_budget": memory_budget, **options}
        return batch.score(lambda h, t: linear_logprobs(h, weight, t, **head), hidden, targets)

    def from_logits(logits: Tensor) -> Scores:
        return batch.score(partial(token_logprobs, **options), logits, targets)

    scores, output = score_forward(inner, batch.run, from_hidden, from_logits)
    logprobs, entropies = (s if s is None else s.to(input_ids.device) for s in scores)
    assert logprobs is not None
    return ModelScores(logprobs, entropies, getattr(output, "aux_loss", None))


def model_head(
    model: Any,
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None = None,
    mask: Tensor | None = None,
    pack: bool = True,
    **model_inputs: Any,
) -> ModelHead:
    """Runs the model up to its head, for one of rlkern's losses to finish.

    The arguments are those of `model_logprobs`.
    """
    inner, batch, scored = _prepare(model, input_ids, attention_mask, mask, pack, model_inputs)
    if (transform := head_transform(inner, batch.run)) is None:
        raise unsupported(inner, "its head is more than a linear layer; use model_logprobs")
    # FSDP and offloading take the head's weights away when its call ends.
    lent = any(isinstance(module, FSDPModule) for module in inner.modules())
    lent = lent or hasattr(inner.get_output_embeddings(), "_hf_hook")

    def from_hidden(hidden: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> Scores:
        return batch.pick(hidden), *(
            w.clone() if lent and w is not None else w for w in (weight, bias)
        )

    found, output = score_forward(inner, batch.run, from_hidden, None, copied=False)
    hidden, weight, bias = found
    assert hidden is not None and weight is not None
    targets, scored = (x.to(hidden.device) for x in (input_ids[:, 1:].long(), scored))
    options = {"bias": bias, "logit_scale": transform[0], "softcap": transform[1]}
    return ModelHead(hidden, weight, targets, scored, options, getattr(output, "aux_loss", None))
