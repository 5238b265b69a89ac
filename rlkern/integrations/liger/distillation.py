"""Liger's fused linear losses against a teacher."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy

from rlkern.head.checks import check_tensor
from rlkern.head.rowwise import no_targets, prepare_teacher, row_mean, uncompiled, with_formula
from rlkern.integrations.liger.common import as_targets, prepared
from rlkern.kernels.head.rowwise import Slab
from rlkern.objectives.distillation import divergence, floored_logprobs
from rlkern.ops import distill_loss
from rlkern.options import check_choice, check_number


class LigerFusedLinearJSD(nn.Module):
    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.jsd_beta, self.ignore_index, self.temperature = jsd_beta, ignore_index, temperature

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:
        mask = None if shift_labels is None else shift_labels != self.ignore_index
        models = (student_input, student_weight, teacher_input, teacher_weight)
        return distill_loss(*models, mask, beta=self.jsd_beta, temperature=self.temperature).loss


class LigerFusedLinearKLDivLoss(nn.Module):
    """KL(target || student), where `target` holds each token's probabilities."""

    def __init__(
        self,
        reduction: str = "batchmean",
        ignore_index: int = -100,
        temperature: float = 1.0,
        eps: float = 1e-10,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("reduction", reduction, ("batchmean", "mean", "sum"))
        self.reduction, self.ignore_index = reduction, ignore_index
        self.temperature, self.eps = temperature, eps

    @uncompiled
    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        target: Tensor,
        shift_labels: Tensor | None = None,
    ) -> Tensor:
        mask = None if shift_labels is None else shift_labels != self.ignore_index
        given = (student_input, student_weight, no_targets(student_input), mask)
        inputs, args = prepared(*given, temperature=self.temperature)
        shape = (*args.targets.shape, len(student_weight))
        check_tensor("target", target, shape, device=student_input.device, kind="float")
        rows = target.detach().flatten(0, -2)

        def formula(slab: Slab) -> list[Tensor]:
            probs = rows[slab.positions].to(slab.logits.dtype)
            gaps = probs.clamp(min=self.eps).log() - floored_logprobs(slab.logits)
            return [(probs * gaps).sum(1)]

        tokens = args.scored.sum().clamp(min=1)
        counts: dict[str, Tensor | float] = {"batchmean": tokens, "mean": tokens * shape[-1]}
        args = with_formula(args, formula, ("losses",))
        return row_mean(inputs, args, counts.get(self.reduction, 1))[0]


class _HardAndSoft(nn.Module):
    """The cross-entropy of the labels, plus a subclass's `_soft` loss at a temperature."""

    def __init__(
        self,
        weight_hard_loss: float = 0.5,
        weight_soft_loss: float = 0.5,
        beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        compiled: bool = True,
        chunk_size: int = 1024,
        return_soft_hard_loss: bool = False,
    ) -> None:
        super().__init__()
        check_number("temperature", temperature, above=0)
        self.weight_hard_loss, self.weight_soft_loss = weight_hard_loss, weight_soft_loss
        self.beta, self.ignore_index, self.temperature = beta, ignore_index, temperature
        self.return_soft_hard_loss = return_soft_hard_loss

    def _soft(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        raise NotImplementedError

    def _formula(self, slab: Slab) -> tuple[Tensor, Tensor, Tensor]:
        soft = self._soft(slab.logits / self.temperature, slab.teacher_logits)
        hard = cross_entropy(slab.logits, slab.targets, reduction="none")
        return self.weight_hard_loss * hard + self.weight_soft_loss * soft, soft, hard

    def _soft_alone(self, *tensors: Any, **biases: Any) -> Tensor | None:
        """The mean soft loss, where a kernel has it. It takes `distill_loss`'s tensors."""
        return None

    @uncompiled
    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        targets = as_targets(true_labels, self.ignore_index)
        inputs, args = prepared(student_input, student_weight, targets, bias=student_bias)
        if not (self.weight_hard_loss or self.return_soft_hard_loss):
            models = (student_input, student_weight, teacher_input, teacher_weight)
            soft = self._soft_alone(
                *models, args.scored, bias=student_bias, teacher_bias=teacher_bias
            )
            if soft is not None:
                return self.weight_soft_loss * soft
        head = (teacher_input, teacher_weight, teacher_bias, 1.0, None, self.temperature)
        teacher, tokens = prepare_teacher(inputs, args, *head), args.scored.sum().clamp(min=1)
        args = with_formula(args, self._formula, ("losses", "soft", "hard"), teacher)
        loss, (_, soft, hard) = row_mean(inputs, args, tokens)
        return (
            (loss, soft.sum() / tokens, hard.sum() / tokens) if self.return_soft_hard_loss else loss
        )


class LigerFusedLinearJSDLoss(_HardAndSoft):
    def _soft(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        check_number("beta", self.beta, at_least=0, at_most=1)
        return divergence(logits, teacher_logits, self.beta)[0]

    def _soft_alone(self, *tensors: Any, **biases: Any) -> Tensor:
        return distill_loss(*tensors, beta=self.beta, temperature=self.temperature, **biases).loss


class LigerFusedLinearCosineSimilarityLoss(_HardAndSoft):
    def _soft(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        return self.beta * (1 - cosine_similarity(logits, teacher_logits))
