"""The chunk loop as operators, for torch.compile, which cannot trace data-dependent chunks.

A built-in loss travels into its operator as data and keeps the early schedule. Anything else
would have to carry a chunk from one operator to the next, so its backward recomputes.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from rlkern.head.arguments import Arguments
from rlkern.head.autograd import Metrics, deferred_gradients, early_gradients, needs_of
from rlkern.head.formula import Formula
from rlkern.head.loop import ChunkLoop
from rlkern.head.opaque import opaque
from rlkern.kernels.head.contract import Transform
from rlkern.kernels.head.gradients import Inputs, Needs
from rlkern.kernels.tensors import score_dtype


def _shapes(tensors: Any, extra: Any, task: str, needs: Needs, dtype: torch.dtype, *_: Any) -> Any:
    inputs = [tensor for tensor, needed in zip(tensors, needs, strict=False) if needed]
    if task == "gradients":
        return [tensor.new_empty(tensor.shape) for tensor in inputs]
    like = [tensors[3], tensors[3], *([] if task == "scores" else inputs)]
    return [tensor.new_empty(tensor.shape, dtype=score_dtype(dtype)) for tensor in like]


@opaque(_shapes)
def head(
    tensors: Sequence[Tensor | None],
    extra: Sequence[Tensor | None],
    task: str,
    needs: Sequence[bool],
    dtype: torch.dtype,
    transform: Sequence[float],
    memory_budget: int,
    backend: str,
    entropy_grad: bool,
    unit: str,
    skip_dead: bool,
) -> list[Tensor]:
    """`task` is "scores", "gradients" (of the upstream in `extra`) or a formula (on `extra`)."""
    hidden, weight, bias, targets, mask, scored, live = cast(Any, tensors)
    options = (Transform(*transform), dtype, memory_budget, backend, entropy_grad, unit)
    args = Arguments(targets, mask, scored, *options, live, skip_dead)
    loop = ChunkLoop(
        Inputs(hidden, weight, bias), args, balance=task not in ("scores", "gradients")
    )
    if task == "scores":
        loop.forward(loop.chunks, "none")
        return list(loop.results())
    if task == "gradients":
        grads = deferred_gradients(loop, needs, cast(Any, extra))
    else:
        sums = early_gradients(Formula.rebuild(task, extra, backend).evaluate, loop, needs)[0]
        grads = [*loop.results(), *sums.sums()]
    return [tensor for tensor in grads if tensor is not None]


def _head(
    inputs: Sequence[Tensor | None],
    args: Arguments,
    extra: Sequence[Tensor | None],
    task: str,
    needs: Needs,
) -> list[Tensor]:
    given = [*inputs, args.targets, args.mask, args.scored, args.live]
    tensors = [None if tensor is None else tensor.detach() for tensor in given]
    options = (args.memory_budget, args.backend, args.entropy_grad, args.unit, args.skip_dead)
    return head(tensors, list(extra), task, list(needs), args.dtype, list(args.transform), *options)


def _spread(grads: Sequence[Tensor], needs: Needs) -> list[Tensor | None]:
    return [grads[sum(needs[:i])] if needed else None for i, needed in enumerate(needs)]


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, args: Arguments, needs: Needs
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.args, ctx.needs = args, needs
        logprobs, entropy = _head([hidden, weight, bias], args, [], "scores", needs)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, logprob_grad: Tensor, entropy_grad: Tensor) -> Any:
        upstream = [logprob_grad, entropy_grad if ctx.args.entropy_grad else None]
        grads = _head(ctx.saved_tensors, ctx.args, upstream, "gradients", ctx.needs)
        return *_spread(grads, ctx.needs), None, None


class _Attach(torch.autograd.Function):
    """Makes `value` depend on `source`, with the gradient `grad`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        ctx.dtype = source.dtype
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return upstream, (ctx.saved_tensors[0] * upstream).to(ctx.dtype), None


def scores(inputs: Inputs, args: Arguments) -> dict[str, Tensor]:
    logprobs, entropy = _Scores.apply(*inputs, args, needs_of(inputs))
    return {"logprobs": logprobs, "entropy": entropy}


def early_loss(formula: Formula, inputs: Inputs, args: Arguments) -> tuple[Tensor, Tensor, Metrics]:
    needs = needs_of(inputs)
    logprobs, entropy, *grads = _head(inputs, args, formula.batch, formula.describe(), needs)
    value, metrics = formula.evaluate(logprobs, entropy)
    for source, grad in zip(inputs, _spread(grads, needs), strict=True):
        if grad is not None:
            value = _Attach.apply(value, source, grad)
    return value, logprobs, metrics
