"""Distillation from a teacher's hidden states and head, over the whole vocabulary."""

from typing import NamedTuple

from torch import Tensor

from rlkern.head.arguments import checked_normalizer, prepare, with_count
from rlkern.head.autograd import Metrics
from rlkern.head.rowwise import no_targets, prepare_teacher, row_mean, uncompiled
from rlkern.kernels.head import distill
from rlkern.options import check_number


class DistillOutput(NamedTuple):
    loss: Tensor
    divergences: Tensor  # of each token, detached; 0 where a token is not scored
    metrics: Metrics


@uncompiled
def distill_loss(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    mask: Tensor | None,
    *,
    beta: float = 1.0,
    normalizer: float | Tensor | None = None,
    num_tokens: int | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    memory_budget: int | None = None,
    backend: str = "auto",
    accumulate_grad: bool = False,
) -> DistillOutput:
    """The mean divergence between the student and the teacher, over the scored tokens.

    `beta` 0 is KL(teacher || student), 1 is the reverse, and between them is the generalised
    Jensen-Shannon divergence. `temperature` applies to both models. The teacher may have another
    hidden size, and gets no gradient. `normalizer` counts tokens.
    """
    check_number("beta", beta, at_least=0, at_most=1)
    head = (bias, logit_scale, softcap, temperature, memory_budget, backend, accumulate_grad)
    inputs, args = prepare(hidden, weight, no_targets(hidden), mask, *head)
    teacher_head = (teacher_bias, teacher_logit_scale, teacher_softcap, temperature)
    teacher = prepare_teacher(inputs, args, teacher_hidden, teacher_weight, *teacher_head)
    settings = (args.dtype, args.transform, teacher, float(beta))
    args = args._replace(kernel=lambda detached: distill.select(backend, detached, *settings))
    args = with_count(args, num_tokens)
    tokens, count = args.scored.sum(), checked_normalizer(normalizer, args)
    some_tokens = tokens.clamp(min=1)
    loss, (divergences, entropy) = row_mean(inputs, args, some_tokens if count is None else count)
    metrics = {"entropy": entropy.sum() / some_tokens, "num_tokens": tokens}
    return DistillOutput(loss, divergences, metrics)
