"""Chooses when gradients are formed, so that a call takes the fewest matmuls.

- "forward": nothing needs a gradient.
- "jacobian": a frozen head keeps dlogp/dX, so backward only scales its rows.
- "deferred": the chunk that fits the budget is kept, and backward scores the rest again.
- "early": the objective is evaluated while each chunk is alive, and backward only scales the
  finished gradients. It is always evaluated on the whole batch, with 0 for log-probs that are
  still to come, which is right as long as it is a sum over units that no chunk boundary cuts.

A support needs no chunks, and under torch.compile the loop runs inside an operator.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from rlkern.head import compiled
from rlkern.head.arguments import Arguments
from rlkern.head.autograd import Deferred, Metrics, Objective, early_loss, needs_of
from rlkern.head.formula import Formula
from rlkern.head.loop import ChunkLoop
from rlkern.head.support import support_logprobs
from rlkern.kernels.head.gradients import Inputs, Needs
from rlkern.options import InputError

Schedule = Literal["forward", "jacobian", "deferred", "early"]


def _choose(loop: ChunkLoop, needs: Needs, *, has_objective: bool) -> Schedule:
    if not any(needs):
        return "forward"
    args, one_chunk = loop.args, len(loop.chunks) <= 1
    frozen = not any(needs[1:]) and loop.kernel.can_factor
    if frozen and not args.entropy_grad:
        return "jacobian"
    if one_chunk:
        return "deferred"
    # fp16 gradients must wait for the loss scale, which arrives in backward.
    if has_objective and args.unit != "batch" and loop.kernel.dtype != torch.float16:
        return "early"
    # The entropy is mostly asked for only to be logged. If it does get a gradient, backward
    # starts again.
    return "jacobian" if frozen else "deferred"


def _outputs(loop: ChunkLoop, inputs: Inputs, schedule: Schedule) -> tuple[Tensor, ...]:
    if schedule != "forward":
        return Deferred.apply(loop, schedule == "jacobian", *inputs)
    loop.forward(loop.chunks, "none")
    return loop.results()


def scores(inputs: Inputs, args: Arguments, support: Tensor | None) -> dict[str, Tensor]:
    """The logprobs, the entropy and any summaries. With a support, the entropy is on request."""
    if args.summaries and (args.shard or support is not None):
        names = ", ".join(args.summaries)
        raise InputError(f"{names} need whole rows of logits: no shard and no support")
    if support is not None:
        dense = scores(inputs, args, None) if args.entropy_grad else {}
        return {**dense, "logprobs": support_logprobs(inputs, args, support)}
    if torch.compiler.is_compiling():
        return compiled.scores(inputs, args)
    loop = ChunkLoop(inputs, args)
    outputs = _outputs(loop, inputs, _choose(loop, needs_of(inputs), has_objective=False))
    return dict(zip(loop.kernel.output_names, outputs, strict=True))


def loss(
    objective: Formula | Objective,
    inputs: Inputs,
    args: Arguments,
    support: Tensor | None,
    *,
    trusted: bool = False,
) -> tuple[Tensor, Tensor, Metrics]:
    """Returns the loss, the detached log-probs and the metrics.

    A `Formula`, or an objective that is `trusted`, is known to be a sum over `args.unit`.
    """
    evaluate = objective.evaluate if isinstance(objective, Formula) else objective
    needs = needs_of(inputs)
    others: Sequence[Tensor | None]
    if support is None and not torch.compiler.is_compiling():
        loop = ChunkLoop(inputs, args, balance=args.unit != "batch")
        schedule = _choose(loop, needs, has_objective=True)
        if schedule == "early":
            trusted = trusted or isinstance(objective, Formula)
            return early_loss(evaluate, loop, inputs, trusted=trusted)
        logprobs, *others = _outputs(loop, inputs, schedule)
    else:
        early = support is None and any(needs) and args.dtype != torch.float16
        if early and isinstance(objective, Formula):
            return compiled.early_loss(objective, inputs, args)
        outputs = scores(inputs, args, support)
        logprobs, others = outputs["logprobs"], [outputs.get("entropy")]
    value, metrics = evaluate(logprobs, *others)
    return value, logprobs.detach(), metrics
