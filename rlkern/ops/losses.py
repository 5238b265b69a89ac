"""Losses straight from hidden states. Each is an objective on log-probs, on one schedule."""

from __future__ import annotations  # torch.compile cannot trace a nested function's annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rlkern.head import schedule, token_loss
from rlkern.head.arguments import Arguments, checked_normalizer, prepare, with_count, with_scored
from rlkern.head.autograd import Metrics
from rlkern.head.checks import check_tensor, scored_tokens
from rlkern.head.chunks import UNITS
from rlkern.head.formula import Formula
from rlkern.kernels.tensors import score_dtype
from rlkern.objectives.policy import PolicyBatch
from rlkern.objectives.preference import PreferenceBatch
from rlkern.objectives.settings import (
    DISCOPOP_TAU,
    SAPO_TEMPERATURES,
    PolicySettings,
    PreferenceSettings,
)
from rlkern.objectives.supervised import SupervisedBatch
from rlkern.ops.advantages import GroupIds, Values, as_vector, t2t_advantages
from rlkern.options import InputError, check_choice, refuse_unused


class LossOutput(NamedTuple):
    loss: Tensor
    logprobs: Tensor  # detached
    metrics: Metrics  # detached tensors, so that nothing syncs until they are read


def _constant(name: str, tensor: Tensor, args: Arguments, *shapes: Sequence[int]) -> Tensor:
    check_tensor(name, tensor, *shapes, device=args.targets.device)
    return tensor.detach().to(score_dtype(args.dtype))


def _per_token(name: str, tensor: Tensor | None, args: Arguments, *, per_row: bool = False) -> Any:
    """`tensor` in the shape of the targets, or as [B, 1] if it has a value `per_row`."""
    if tensor is None:
        return None
    shape = args.targets.shape
    rows = [shape[:1], (shape[0], 1)] if per_row and len(shape) == 2 else []
    values = _constant(name, tensor, args, shape, *rows)
    return values if values.dim() == len(shape) else values[:, None]


def _need_rows(targets: Tensor, what: str, *, pairs: bool = False) -> None:
    if targets.dim() != 2:
        raise InputError(f"{what} needs hidden as [B, L, H]; [N, H] does not say where rows end")
    if pairs and len(targets) % 2:
        raise InputError(
            f"{what} needs hidden to hold the chosen rows and then as many rejected ones, "
            f"but it has {len(targets)} rows"
        )


def fused_loss(
    objective: Callable[..., Tensor | tuple[Tensor, Metrics]],
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    mask: Tensor | None = None,
    *,
    unit: str = "sequence",
    entropy: bool = False,
    support: Tensor | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    memory_budget: int | None = None,
    backend: str = "auto",
    accumulate_grad: bool = False,
) -> LossOutput:
    """Any PyTorch objective on log-probs, with as few matmuls as the built-in losses.

    `objective(logprobs)`, or `objective(logprobs, entropy)` with `entropy=True`, gets tensors
    shaped like `targets` and returns a scalar, or a scalar and a dict of metrics. It may be called
    several times. `unit` says what it is a sum over: each "token", "sequence" or "pair" (rows i and
    B / 2 + i), or only the whole "batch". A unit that is too small costs time, never correctness.
    """
    if not callable(objective):
        raise TypeError(f"objective must be callable, not {type(objective).__name__}")
    check_choice("unit", unit, UNITS)
    head = (bias, logit_scale, softcap, temperature, memory_budget, backend, accumulate_grad)
    inputs, args = prepare(hidden, weight, targets, mask, *head)
    if unit == "pair":
        _need_rows(targets, "unit='pair'", pairs=True)
    unit = "token" if unit == "sequence" and targets.dim() == 1 else unit
    args = args._replace(entropy_grad=bool(entropy), unit=unit)

    def checked(logprobs: Tensor, entropies: Tensor | None) -> tuple[Tensor, Metrics]:
        result = objective(logprobs, entropies) if entropy else objective(logprobs)
        value, metrics = result if isinstance(result, tuple) else (result, {})
        check_tensor("the objective's result", value, (), kind="float")
        return value, {k: v.detach() if isinstance(v, Tensor) else v for k, v in metrics.items()}

    return LossOutput(*schedule.loss(checked, inputs, args, support))


def sft_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    mask: Tensor | None,
    *,
    normalizer: float | Tensor | None = None,
    num_tokens: int | None = None,
    support: Tensor | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    memory_budget: int | None = None,
    backend: str = "auto",
    accumulate_grad: bool = False,
) -> LossOutput:
    """The mean negative log-likelihood of the scored tokens. `normalizer` counts tokens."""
    head = (bias, logit_scale, softcap, temperature, memory_budget, backend, accumulate_grad)
    inputs, args = prepare(hidden, weight, targets, mask, *head, lazy=True)
    args = with_count(args, num_tokens, support)
    if token_loss.serves(inputs, args, support):
        return LossOutput(*token_loss.loss(inputs, args, normalizer))
    args = with_scored(args)
    batch = SupervisedBatch(args.scored, checked_normalizer(normalizer, args))
    formula = Formula("supervised", None, batch, backend)
    return LossOutput(*schedule.loss(formula, inputs, args, support))


def grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    mask: Tensor | None,
    advantages: Tensor,
    *,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    beta: float = 0.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    loss_type: str = "dapo",
    normalizer: float | Tensor | None = None,
    weights: Tensor | None = None,
    dual_clip: float | None = None,
    entropy_coef: float = 0.0,
    importance_sampling_level: str = "token",
    use_bias_correction_kl: bool = False,
    max_length: int | None = None,
    sapo_temperature_pos: float = SAPO_TEMPERATURES[0],
    sapo_temperature_neg: float = SAPO_TEMPERATURES[1],
    skip_zero_advantage: bool = False,
    num_tokens: int | None = None,
    support: Tensor | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    memory_budget: int | None = None,
    backend: str = "auto",
    accumulate_grad: bool = False,
) -> LossOutput:
    """The GRPO family of losses; docs/api.md gives each formula.

    `advantages` and `weights` are per row or per token. Without `old_logprobs` the step is
    on-policy: every ratio is 1, and a loss near 0 is normal. `normalizer` is the count to divide
    by, over all micro-batches and ranks: tokens for dapo, bnpo and cispo, sequences for the rest.
    """
    settings = PolicySettings(
        loss_type,
        beta,
        epsilon,
        epsilon_high,
        dual_clip,
        entropy_coef,
        importance_sampling_level,
        use_bias_correction_kl,
        max_length,
        sapo_temperature_pos,
        sapo_temperature_neg,
    )
    head = (bias, logit_scale, softcap, temperature, memory_budget, backend, accumulate_grad)
    inputs, args = prepare(hidden, weight, targets, mask, *head, lazy=True)
    if settings.counts_sequences:
        _need_rows(targets, f"loss_type={loss_type!r}")
    if settings.by_sequence:
        _need_rows(targets, "importance_sampling_level='sequence'")
        args = args._replace(unit="sequence")
    if ref_logprobs is None and (beta or use_bias_correction_kl):
        name = "beta" if beta else "use_bias_correction_kl"
        raise InputError(f"{name} is set, so the KL term needs ref_logprobs")
    check_tensor("advantages", advantages)
    constants = (
        _per_token("advantages", advantages, args, per_row=True),
        _per_token("weights", weights, args, per_row=True),
        _per_token("old_logprobs", old_logprobs, args),
        _per_token("ref_logprobs", ref_logprobs, args),
    )
    can_die = not (beta or entropy_coef)  # whether an advantage of 0 means no gradient
    args = args._replace(skip_dead=can_die and bool(skip_zero_advantage))
    args = with_count(args, num_tokens, support)._replace(entropy_grad=entropy_coef != 0)
    # The token kernels skip single tokens, which are whole rows if each row has one advantage.
    fits = not (entropy_coef or (args.skip_dead and advantages.dim() == 2))
    if fits and settings.has_kernel and token_loss.serves(inputs, args, support):
        return LossOutput(*token_loss.loss(inputs, args, normalizer, settings, constants))

    args, count = with_scored(args), checked_normalizer(normalizer, args)
    # Places that are not scored may hold anything.
    masked: Any = [None if tensor is None else tensor.where(args.scored, 0) for tensor in constants]
    advantages, weights, old, ref = masked
    if can_die:
        live = advantages != 0
        if args.skip_dead:
            if count is None and not settings.counts_sequences:
                count = args.scored.sum().clamp(min=1)
            rows = live.any(1, keepdim=True) if live.dim() == 2 else live
            args = args._replace(scored=args.scored & rows)
        args = args._replace(live=live)
    batch = PolicyBatch(args.scored, advantages, old, ref, weights, count)
    formula = Formula("policy", settings, batch, backend)
    return LossOutput(*schedule.loss(formula, inputs, args, support))


def t2t_grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    mask: Tensor | None,
    correct: Values,
    group_ids: GroupIds,
    *,
    max_length: int,
    min_length: int = 0,
    alpha: float = 0.2,
    finished: Values | None = None,
    scale: str = "group",
    backend: str = "auto",
    **options: Any,
) -> LossOutput:
    """`t2t_advantages`, with each row's scored tokens as its length, and then `grpo_loss`.

    The batch must hold whole groups. `options` are those of `grpo_loss`.
    """
    check_tensor("targets", targets, kind="integer")
    if mask is not None:
        check_tensor("mask", mask, targets.shape, device=targets.device)
    _need_rows(targets, "t2t_grpo_loss")
    lengths = scored_tokens(targets.long(), mask).sum(1)
    shaped = t2t_advantages(
        as_vector("correct", correct, lengths),
        lengths,
        group_ids,
        max_length=max_length,
        min_length=min_length,
        alpha=alpha,
        finished=finished,
        scale=scale,
        backend=backend,
    )
    if options.get("loss_type") == "dr_grpo":
        options["max_length"] = max_length
    out = grpo_loss(hidden, weight, targets, mask, shaped.advantages, backend=backend, **options)
    out.metrics["reward"] = shaped.rewards.sum() / max(len(lengths), 1)
    return out


def dpo_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    mask: Tensor | None,
    ref_logprobs: Tensor,
    *,
    beta: float = 0.1,
    loss_type: str = "sigmoid",
    normalizer: float | Tensor | None = None,
    weights: Tensor | None = None,
    margins: Tensor | None = None,
    label_smoothing: float = 0.0,
    sft_weight: float = 0.0,
    length_normalize: bool = False,
    length_penalty: float = 0.0,
    ld_alpha: float = 1.0,
    discopop_tau: float = DISCOPOP_TAU,
    support: Tensor | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    memory_budget: int | None = None,
    backend: str = "auto",
    accumulate_grad: bool = False,
) -> LossOutput:
    """The DPO family of losses; docs/api.md gives each formula.

    `hidden` is [2P, L, H]: P chosen rows, then their P rejected rows. `ref_logprobs` is per token
    or per row, `weights` and `margins` are per pair, and `normalizer` counts pairs.
    """
    settings = PreferenceSettings(
        loss_type,
        beta,
        label_smoothing,
        sft_weight,
        length_normalize,
        length_penalty,
        ld_alpha,
        discopop_tau,
    )
    head = (bias, logit_scale, softcap, temperature, memory_budget, backend, accumulate_grad)
    inputs, args = prepare(hidden, weight, targets, mask, *head)
    _need_rows(targets, "dpo_loss", pairs=True)
    refuse_unused("margins", margins is not None and not settings.has_margin, loss_type)
    ref = _constant("ref_logprobs", ref_logprobs, args, targets.shape, targets.shape[:1])
    if ref.dim() == 1 and ld_alpha != 1:
        raise InputError("ld_alpha weights single tokens, so ref_logprobs must be per token")
    filled, pairs = args.scored.any(1), len(targets) // 2
    present = filled[:pairs] | filled[pairs:]
    margins, weights = (
        None if tensor is None else _constant(name, tensor, args, [pairs]).where(present, 0)
        for name, tensor in (("margins", margins), ("weights", weights))
    )
    ref = ref.where(filled if ref.dim() == 1 else args.scored, 0)
    batch = PreferenceBatch(
        args.scored, ref, margins, weights, checked_normalizer(normalizer, args)
    )
    formula = Formula("preference", settings, batch, backend)
    live = None if weights is None else (weights != 0).repeat(2)[:, None] & args.scored
    args = args._replace(unit="pair", live=live)
    return LossOutput(*schedule.loss(formula, inputs, args, support))
