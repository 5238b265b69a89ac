"""Liger's fused linear cross-entropy."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from rlkern.head import schedule
from rlkern.head.checks import check_tensor
from rlkern.head.rowwise import row_mean, uncompiled, with_formula
from rlkern.integrations.liger.common import as_targets, prepared
from rlkern.kernels.head.rowwise import Slab
from rlkern.options import check_choice, check_number


@dataclass
class CrossEntropyOutput:
    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


class LigerFusedLinearCrossEntropyLoss(nn.Module):
    """Label smoothing and the z-loss need whole rows of logits. The rest needs only log-probs."""

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
    ) -> None:
        super().__init__()
        check_number("label_smoothing", label_smoothing, at_least=0, at_most=1)
        check_number("lse_square_scale", lse_square_scale)
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.ce_weight, self.ignore_index, self.softcap = ce_weight, ignore_index, softcap
        self.lse_square_scale, self.label_smoothing = lse_square_scale, label_smoothing
        self.reduction, self.use_token_scaling = reduction, use_token_scaling
        self.returns = (return_z_loss, return_token_accuracy, return_predicted_tokens)

    def _scaled(self, losses: Tensor, logprobs: Tensor) -> Tensor:
        return losses * logprobs.detach().exp() if self.use_token_scaling else losses

    def _whole_rows(self, classes: Tensor, slab: Slab) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's loss, z-loss and likeliest id. `classes` weighs the ids."""
        logprobs, at = slab.logits.log_softmax(1), slab.targets[:, None]
        chosen, smoothing = logprobs.gather(1, at)[:, 0], self.label_smoothing
        losses = (smoothing - 1) * classes[slab.targets] * chosen
        if smoothing:
            losses = losses - smoothing * (logprobs * classes).mean(1)
        z_losses = self.lse_square_scale * (slab.logits.gather(1, at)[:, 0] - chosen).square()
        losses, z_losses = self._scaled(losses + z_losses, chosen), self._scaled(z_losses, chosen)
        return losses, z_losses, slab.logits.argmax(1)

    @uncompiled
    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        targets = as_targets(target, self.ignore_index)
        inputs, args = prepared(_input, lin_weight, targets, bias=bias, softcap=self.softcap)
        tokens, ids = args.scored.sum().clamp(min=1), targets.clamp(0, len(lin_weight) - 1)
        count = tokens if self.reduction == "mean" else 1
        wide = torch.promote_types(args.dtype, torch.float32)
        classes = targets.new_ones(len(lin_weight), dtype=wide)
        if self.ce_weight is not None:
            check_tensor("ce_weight", self.ce_weight, classes.shape, kind="float")
            classes = self.ce_weight.detach().to(classes)
            if self.reduction == "mean":  # a weighted mean, but the z-loss's is plain
                total = (classes[ids] * args.scored).sum()
                classes = classes * (tokens / total.where(total != 0, 1))

        def losses_of(logprobs: Tensor) -> Tensor:
            return self._scaled(-classes[ids] * logprobs, logprobs)

        if self.label_smoothing or self.lse_square_scale:
            names = ("losses", "z_losses", "top_id")
            args = with_formula(args, partial(self._whole_rows, classes), names)
            if self.reduction == "none":
                loss, z_losses, top = schedule.scores(inputs, args, None).values()
            else:
                loss, (_, z_losses, top) = row_mean(inputs, args, count)
        else:
            args = args._replace(summaries=("top_id",) if any(self.returns[1:]) else None)
            if self.reduction == "none":
                logprobs, *_, top = schedule.scores(inputs, args, None).values()
                loss = losses_of(logprobs)
            else:
                loss, (*_, top) = row_mean(inputs, args, count, losses_of)
            z_losses = torch.zeros_like(top)
        if not any(self.returns):
            return loss
        accuracy = ((top == targets) & args.scored).float()
        if self.reduction != "none":
            z_losses, accuracy = z_losses.sum() / count, accuracy.sum() / tokens
        extras = (z_losses, accuracy, top.long().where(args.scored, -1))
        kept = (
            extra if wanted else None for extra, wanted in zip(extras, self.returns, strict=True)
        )
        return CrossEntropyOutput(loss, *kept)
