"""The checked arguments that every function on hidden states shares."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkern.head.checks import (
    Fault,
    can_read,
    check_tensor,
    check_tokens,
    is_sharded,
    read_checked,
    scored_tokens,
)
from rlkern.head.sharded import check_same_batch, localize
from rlkern.kernels import backends
from rlkern.kernels.head.contract import HeadKernel, Rows, Transform
from rlkern.kernels.head.gradients import Inputs
from rlkern.kernels.head.sharded import Shard
from rlkern.kernels.tensors import autocast_dtype, score_dtype
from rlkern.options import InputError, check_choice, check_count, check_number


class Arguments(NamedTuple):
    """All that a function on hidden states was given, checked, but its differentiable `Inputs`."""

    targets: Tensor  # [N] or [B, L]
    mask: Tensor | None
    scored: Any  # a tensor, unless `prepare` was `lazy`
    transform: Transform
    dtype: torch.dtype  # of the inputs, after autocast
    memory_budget: int
    backend: str
    entropy_grad: bool = False  # whether the entropy is differentiable
    unit: str = "token"  # the most tokens that the objective couples
    live: Tensor | None = None  # false where the loss has no derivative
    skip_dead: bool = False  # whether `scored` leaves out rows that `mask` and `targets` keep
    shard: Shard | None = None
    summaries: tuple[str, ...] | None = None  # more per-token outputs, as `head.select` takes them
    num_tokens: int | None = None  # how many are scored, if the caller knows
    kernel: Callable[[Inputs], HeadKernel] | None = None  # for a loss on whole rows of logits
    # The checked rows, and how many are live, if a kernel has ordered them. The loop then takes
    # dLoss/dlogprob in that order too.
    order: tuple[Rows, int] | None = None
    accumulating: Tensor | None = None  # the weight, if dW may go straight into its `.grad`


def _default_budget(weight: Tensor, shard: Shard | None) -> int:
    """Room for 4,096 16-bit rows on a GPU, which fill it in dX, and for 1,024 on a CPU."""
    columns = shard.widest if shard else weight.shape[0]
    if weight.is_cpu:
        return 1 << 28 if columns < 65000 else 1 << 30
    # A second chunk would bring an fp32 sum of dW, so a first one of that size costs no memory.
    return max(1 << 30, (columns + -columns % 64) * max(4 * weight.shape[1], 2 * 4096))


def check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = "") -> None:
    check_tensor(f"{prefix}weight", weight, device=hidden.device, kind="float")
    if weight.dim() != 2 or weight.shape[1] != hidden.shape[-1] or len(weight) == 0:
        wanted = f"[vocabulary, {hidden.shape[-1]}] to match {prefix}hidden"
        raise InputError(f"{prefix}weight must have shape {wanted}, not {list(weight.shape)}")
    if bias is not None:
        check_tensor(f"{prefix}bias", bias, weight.shape[:1], device=hidden.device, kind="float")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and autocast_dtype(tensor) != autocast_dtype(hidden):
            raise TypeError(
                f"{prefix}{name} has dtype {tensor.dtype} and {prefix}hidden has {hidden.dtype}; "
                "cast one of them, or call under torch.autocast"
            )


def prepare(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    temperature: float,
    memory_budget: int | None,
    backend: str,
    accumulate_grad: bool = False,
    *,
    lazy: bool = False,
) -> tuple[Inputs, Arguments]:
    """`lazy` leaves the scored tokens to `with_scored`, for a caller that may not need them."""
    shard = None
    if is_sharded(weight):
        if torch.compiler.is_compiling():
            raise InputError("a sharded weight cannot be used under torch.compile")
        hidden, weight, bias, shard = localize(hidden, weight, bias)
    check_tokens("hidden", hidden, targets, mask)
    check_head(hidden, weight, bias)
    dtype = autocast_dtype(hidden)
    check_number("logit_scale", logit_scale, above=0)
    check_number("temperature", temperature, above=0)
    if softcap is not None:
        check_number("softcap", softcap, above=0)
    if memory_budget is None:
        memory_budget = _default_budget(weight, shard)
    check_count("memory_budget", memory_budget)
    check_choice("backend", backend, ("auto", *backends.NAMES))

    targets = targets.long()
    if shard:
        check_same_batch(shard, hidden, targets, scored_tokens(targets, mask))
    transform = Transform.of(logit_scale, softcap, temperature)
    args = Arguments(targets, mask, None, transform, dtype, memory_budget, backend, shard=shard)
    if accumulate_grad and weight.requires_grad and not torch.compiler.is_compiling():
        args = args._replace(accumulating=weight)
    return Inputs(hidden.flatten(0, -2), weight, bias), args if lazy else with_scored(args)


def with_scored(args: Arguments) -> Arguments:
    return args._replace(scored=scored_tokens(args.targets, args.mask))


def with_count(args: Arguments, num_tokens: int | None, support: Tensor | None = None) -> Arguments:
    """The caller's count of scored tokens, which spares the call its host sync."""
    if num_tokens is None:
        return args
    check_count("num_tokens", num_tokens, at_least=0)
    if args.unit != "token" or args.skip_dead or args.shard or support is not None:
        raise InputError(
            "num_tokens cannot spare the sync of a sequence-level loss, skip_zero_advantage, "
            "a support or a sharded weight; leave it out"
        )
    if num_tokens > args.targets.numel():
        raise InputError(f"num_tokens is {num_tokens}, but there are {args.targets.numel()} tokens")
    return args._replace(num_tokens=num_tokens)


def check_normalizer(count: float | Tensor | None, args: Arguments) -> None:
    if isinstance(count, Tensor):
        device = None if count.is_cpu else args.targets.device
        check_tensor("normalizer", count, (), (1,), device=device)
        if can_read(count):
            value = count.detach().reshape(()).to(score_dtype(args.dtype))
            read_checked([Fault(~(value >= 0), value, "normalizer", "must be at least 0")])
    elif count is not None:
        check_number("normalizer", count, at_least=0)


def checked_normalizer(count: float | Tensor | None, args: Arguments) -> Tensor | None:
    """A count of 0 means that every term is 0 too, and becomes 1."""
    check_normalizer(count, args)
    if count is None:
        return None
    if not isinstance(count, Tensor):
        return args.targets.new_full((), count or 1, dtype=score_dtype(args.dtype))
    count = count.detach().reshape(()).to(score_dtype(args.dtype))
    return count.where(count != 0, 1)
