"""Divergences between a student's and a teacher's whole distributions, a row of logits each."""

import math

import torch
from torch import Tensor

_LOWEST = -1e4  # stands for a log-prob of -inf, so that its product with a probability of 0 is 0


def floored_logprobs(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1).clamp(min=_LOWEST)


def divergence(logits: Tensor, teacher_logits: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Each row's divergence, and the student's entropy. q is the student and p the teacher.

    `beta` 0 is KL(p || q) and 1 is KL(q || p). Between them it is
    (1 - beta) KL(q || m) + beta KL(p || m), for the mixture m = (1 - beta) q + beta p.
    """
    log_q, log_p = floored_logprobs(logits), floored_logprobs(teacher_logits)
    q = log_q.exp()
    entropy = -(q.detach() * log_q.detach()).sum(-1)
    if beta == 1:
        return (q * (log_q - log_p)).sum(-1), entropy
    if beta == 0:
        return (log_p.exp() * (log_p - log_q)).sum(-1), entropy
    # The mixture minimises the sum, so no gradient flows through it.
    log_m = torch.logaddexp(log_q.detach() + math.log1p(-beta), log_p + math.log(beta))
    of_student, of_teacher = (q * (log_q - log_m)).sum(-1), (log_p.exp() * (log_p - log_m)).sum(-1)
    return (1 - beta) * of_student + beta * of_teacher, entropy
