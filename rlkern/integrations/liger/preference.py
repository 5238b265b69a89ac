"""Liger's fused linear losses on preferences: DPO, CPO, SimPO and ORPO on pairs, and KTO."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from rlkern.head.checks import IGNORE_INDEX, check_tensor
from rlkern.integrations.liger.common import as_targets, reference_logprobs
from rlkern.objectives.preference import PreferenceBatch, pair_terms
from rlkern.objectives.settings import PreferenceSettings
from rlkern.ops import fused_loss, sft_loss
from rlkern.options import InputError, refuse_unused

Result = tuple[Tensor, tuple[Tensor, ...]]
# Each pair's loss, and Liger's extra results, from log-probs and where they are scored.
PairFormula = Callable[[Tensor, Tensor], tuple[Tensor, Sequence[Tensor]]]


def _row_logprobs(logprobs: Tensor, scored: Tensor, average: bool) -> Tensor:
    return logprobs.sum(1) / scored.sum(1).clamp(min=1) if average else logprobs.sum(1)


@torch.no_grad()
def _mean_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, wide: torch.dtype) -> Tensor:
    """Of each row. The mean is linear in both, so it needs no matmul."""
    means = (hidden.mean(1, dtype=wide) * weight.mean(0, dtype=wide)).sum(1)
    return means if bias is None else means + bias.mean(dtype=wide)


class _Paired(nn.Module):
    """A pair loss plus `nll_weight` times the chosen rows' NLL; None leaves that out."""

    def __init__(self, ignore_index: int, nll_weight: float | None, average: bool) -> None:
        super().__init__()
        self.ignore_index, self.nll_weight, self.average = ignore_index, nll_weight, average

    def _loss(
        self,
        formula: PairFormula,
        weight: Tensor,
        hidden: Tensor,
        labels: Tensor,
        bias: Tensor | None,
        nll_labels: Tensor | None = None,
    ) -> Result:
        """Returns the loss and (both log-probs, both mean logits, the NLL, the extras)."""
        targets, pairs = as_targets(labels, self.ignore_index), len(labels) // 2
        scored = targets != IGNORE_INDEX
        in_nll, apart = scored[:pairs] & (self.nll_weight is not None), None
        if nll_labels is not None and self.nll_weight is not None:
            check_tensor("nll_target", nll_labels, labels.shape, device=labels.device)
            wanted = as_targets(nll_labels, self.ignore_index)[:pairs]
            in_nll = wanted != IGNORE_INDEX
            if (in_nll & scored[:pairs] & (wanted != targets[:pairs])).any():
                apart = sft_loss(hidden[:pairs], weight, wanted, None, bias=bias).loss
            else:  # as when they only add the prompt, so one pass scores both
                targets = torch.cat([wanted.where(in_nll, targets[:pairs]), targets[pairs:]])

        def objective(logprobs: Tensor) -> tuple[Tensor, dict[str, Any]]:
            losses, extras = formula(logprobs.where(scored, 0), scored)
            nll = -logprobs[:pairs].where(in_nll, 0).sum() / in_nll.sum().clamp(min=1)
            nll = nll if apart is None else apart
            results = [extra.detach() for extra in (nll, *extras)]
            return losses.mean() + (self.nll_weight or 0) * nll, {"results": results}

        out = fused_loss(objective, hidden, weight, targets, unit="pair", bias=bias)
        rows = _row_logprobs(out.logprobs.where(scored, 0), scored, self.average)
        means = _mean_logits(hidden, weight, bias, rows.dtype).view(2, pairs).mean(1)
        return out.loss, (*rows.chunk(2), *means, *out.metrics["results"])


class LigerFusedLinearDPOLoss(_Paired):
    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        compute_nll_loss: bool = False,
        compiled: bool = True,
        use_ref_model: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
        loss_type: str = "sigmoid",
        label_smoothing: float = 0.0,
        discopop_tau: float = 0.05,
    ) -> None:
        super().__init__(ignore_index, alpha if compute_nll_loss else None, average_log_prob)
        if loss_type == "ipo":
            raise InputError("Liger has no loss_type='ipo'; use rlkern.dpo_loss")
        refuse_unused(
            "label_smoothing", bool(label_smoothing) and loss_type == "sigmoid", loss_type
        )
        more: dict[str, Any] = {"discopop_tau": discopop_tau} if loss_type == "discopop" else {}
        self.settings = PreferenceSettings(
            loss_type, beta, label_smoothing, length_normalize=average_log_prob, **more
        )
        self.use_ref_model = use_ref_model

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
    ) -> Result:
        ref = torch.zeros_like(target, dtype=torch.float32)
        if self.use_ref_model:
            targets = as_targets(target, self.ignore_index)
            ref = reference_logprobs(ref_input, ref_weight, targets, bias=ref_bias)

        def formula(logprobs: Tensor, scored: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
            batch = PreferenceBatch(scored, ref, None, None, None)
            losses, rewards = pair_terms(logprobs, batch, self.settings)
            return losses, rewards.unbind()

        return self._loss(formula, lin_weight, _input, target, bias)


class _ReferenceFree(_Paired):
    """The sigmoid loss with no reference, and with a `margin`."""

    beta: float
    label_smoothing: float
    margin = 0.0

    def _formula(self, logprobs: Tensor, scored: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        chosen, rejected = (self.beta * _row_logprobs(logprobs, scored, self.average)).chunk(2)
        logit, flip = chosen - rejected - self.margin, self.label_smoothing
        return (flip - 1) * logsigmoid(logit) - flip * logsigmoid(-logit), (chosen, rejected)

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Result:
        return self._loss(self._formula, lin_weight, _input, target, bias)


class LigerFusedLinearCPOLoss(_ReferenceFree):
    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
    ) -> None:
        super().__init__(ignore_index, alpha if compute_nll_loss else None, average_log_prob)
        self.beta, self.label_smoothing = beta, label_smoothing


class LigerFusedLinearSimPOLoss(_ReferenceFree):
    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        alpha: float = 1.0,
        label_smoothing: float = 0.0,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        gamma: float = 0.5,
        chunk_size: int = 1,
    ) -> None:
        super().__init__(ignore_index, alpha if compute_nll_loss else None, average=True)
        self.beta, self.label_smoothing, self.margin = beta, label_smoothing, gamma


class LigerFusedLinearORPOLoss(_Paired):
    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compute_nll_loss: bool = True,
        compiled: bool = True,
        chunk_size: int = 1,
    ) -> None:
        super().__init__(ignore_index, 1.0 if compute_nll_loss else None, average=True)
        self.beta = beta

    def _formula(self, logprobs: Tensor, scored: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        means = _row_logprobs(logprobs, scored, average=True)
        # The clamp keeps the odds finite for a row that is certain, or has no tokens.
        chosen, rejected = (means - (-means.clamp(max=-1e-12).expm1()).log()).chunk(2)
        ratio = logsigmoid(chosen - rejected)
        extras = (*(self.beta * means).chunk(2), ratio.mean(), (chosen - rejected).mean())
        return -self.beta * ratio, extras

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        nll_target: Tensor | None = None,
    ) -> Result:
        return self._loss(self._formula, lin_weight, _input, target, bias, nll_target)


class LigerFusedLinearKTOLoss(nn.Module):
    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compiled: bool = True,
        use_ref_model: bool = False,
        average_log_prob: bool = False,
        chunk_size: int = 1,
    ) -> None:
        super().__init__()
        self.ignore_index, self.beta = ignore_index, beta
        self.use_ref_model, self.average = use_ref_model, average_log_prob

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        preference_labels: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        kl: Tensor | None = None,
    ) -> Result:
        """Returns the loss and the sums of log-probs, logits and rewards: chosen, then rejected."""
        targets = as_targets(target, self.ignore_index)
        if preference_labels is None or targets.dim() != 2:
            raise InputError("KTO needs [B, L] targets, and preference_labels for their rows")
        check_tensor("preference_labels", preference_labels, target.shape[:1], device=target.device)
        scored, liked = targets != IGNORE_INDEX, preference_labels.bool()
        baseline: Tensor | float = 0.0 if kl is None else torch.as_tensor(kl).detach()
        ref: Tensor | float = 0.0
        if self.use_ref_model:
            ref = reference_logprobs(ref_input, ref_weight, targets, bias=ref_bias)
            ref = _row_logprobs(ref, scored, self.average)

        def objective(logprobs: Tensor) -> Tensor:
            gains = self.beta * (_row_logprobs(logprobs, scored, self.average) - ref - baseline)
            return torch.sigmoid(torch.where(liked, -gains, gains)).mean()

        out = fused_loss(objective, _input, lin_weight, targets, bias=bias)
        rows = _row_logprobs(out.logprobs, scored, self.average)
        logits = _mean_logits(_input, lin_weight, bias, rows.dtype) * targets.shape[1]
        per_row = (rows, logits * len(lin_weight), self.beta * (rows - ref))
        return out.loss, tuple(r.where(side, 0).sum() for r in per_row for side in (liked, ~liked))
