"""Losses on whole rows of logits, through the chunk loop. See `kernels.head.rowwise`."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from rlkern.head import schedule
from rlkern.head.arguments import Arguments, check_head
from rlkern.head.autograd import Metrics
from rlkern.head.checks import check_tensor
from rlkern.kernels.head.contract import Transform
from rlkern.kernels.head.gradients import Inputs
from rlkern.kernels.head.rowwise import FormulaHead, RowFormula, Teacher
from rlkern.kernels.tensors import autocast_dtype
from rlkern.options import InputError, check_number

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    """`torch.compiler.disable`, without loading the compiler for callers that never use it."""

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        compiling = torch.compiler.is_compiling()
        return (torch.compiler.disable(function) if compiling else function)(*args, **options)

    return cast(F, call)


def no_targets(hidden: Tensor) -> Tensor:
    """Valid ids, for a loss that has none."""
    check_tensor("hidden", hidden)
    return hidden.new_zeros(hidden.shape[:-1], dtype=torch.long)


def prepare_teacher(
    student: Inputs,
    args: Arguments,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logit_scale: float,
    softcap: float | None,
    temperature: float,
) -> Teacher:
    """The teacher is multiplied in the student's dtype, so its own may be narrower."""
    check_tensor("teacher_hidden", hidden, device=args.targets.device, kind="float")
    if hidden.shape[:-1] != args.targets.shape or hidden.shape[-1] == 0:
        wanted = f"{[*args.targets.shape, 'H']} to match hidden"
        raise InputError(f"teacher_hidden must have shape {wanted}, not {list(hidden.shape)}")
    check_head(hidden, weight, bias, "teacher_")
    if torch.promote_types(autocast_dtype(hidden), args.dtype) != args.dtype:
        raise TypeError(
            f"teacher_hidden has dtype {hidden.dtype}, which hidden's {args.dtype} cannot hold; "
            "cast one of them, or call under torch.autocast"
        )
    if len(weight) != len(student.weight) and not args.shard:
        raise InputError(
            f"teacher_weight has {len(weight)} rows and weight has {len(student.weight)}. If one "
            "tokeniser serves both and a head is only padded, cut it: weight[:vocabulary]"
        )
    check_number("teacher_logit_scale", logit_scale, above=0)
    if softcap is not None:
        check_number("teacher_softcap", softcap, above=0)
    bias = None if bias is None else bias.detach()
    inputs = Inputs(hidden.detach().flatten(0, -2), weight.detach(), bias)
    return Teacher(inputs, Transform.of(logit_scale, softcap, temperature))


def with_formula(
    args: Arguments, formula: RowFormula, names: tuple[str, ...], teacher: Teacher | None = None
) -> Arguments:
    """`names` are those of the formula's results."""
    settings: dict[str, Any] = {
        "dtype": args.dtype,
        "transform": args.transform,
        "teacher": teacher,
    }
    return args._replace(
        kernel=partial(FormulaHead, **settings, output_names=names, formula=formula)
    )


def row_mean(
    inputs: Inputs,
    args: Arguments,
    count: Tensor | float,
    to_losses: Callable[[Tensor], Tensor] = lambda losses: losses,
) -> tuple[Tensor, list[Tensor]]:
    """The sum of the tokens' losses over `count`, and each of the kernel's per-token results.

    `to_losses` makes each token's loss from its first result.
    """

    def objective(first: Tensor, *others: Tensor | None) -> tuple[Tensor, Metrics]:
        results: Any = (first.detach(), *others)
        return to_losses(first).sum() / count, {str(i): result for i, result in enumerate(results)}

    loss, _, results = schedule.loss(objective, inputs, args, None, trusted=True)
    return loss, list(results.values())
