"""Sends a checked call down its path: over a support, under torch.compile, or on the schedule."""

import torch
from torch import Tensor

from rlkern.head import autograd, compiled
from rlkern.head.arguments import Call, Inputs
from rlkern.head.autograd import Metrics, Objective
from rlkern.head.formula import Formula
from rlkern.head.support import support_logprobs


def scores(inputs: Inputs, call: Call, support: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The entropy is always over the whole vocabulary; with a support it is only on request."""
    if support is not None:
        entropy = scores(inputs, call, None)[1] if call.entropy_grad else None
        return support_logprobs(inputs, call, support), entropy
    return (compiled if torch.compiler.is_compiling() else autograd).scores(inputs, call)


def loss(
    objective: Formula | Objective, inputs: Inputs, call: Call, support: Tensor | None
) -> tuple[Tensor, Tensor, Metrics]:
    """Returns the loss, the detached log-probs and the metrics."""
    evaluate = objective.evaluate if isinstance(objective, Formula) else objective
    if support is None and not torch.compiler.is_compiling():
        return autograd.loss(evaluate, inputs, call, trusted=isinstance(objective, Formula))
    early = any(autograd.needs_of(inputs)) and call.dtype != torch.float16
    if support is None and isinstance(objective, Formula) and early:
        return compiled.loss(objective, inputs, call)
    logprobs, entropy = scores(inputs, call, support)
    value, metrics = evaluate(logprobs, entropy)
    return value, logprobs.detach(), metrics
