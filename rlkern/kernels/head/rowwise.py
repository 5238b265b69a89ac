"""Heads for a loss that needs a token's whole row of logits, and perhaps a teacher's too.

Such a loss is one number a token. So while a chunk's logits are alive they are overwritten with
that number's derivative, and backward is the usual two matmuls.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkern.kernels.head import matmuls, reference
from rlkern.kernels.head.contract import Form, Rows, ScoredChunk, Transform
from rlkern.kernels.head.gradients import Gradients, Inputs
from rlkern.kernels.head.library import LibraryHead
from rlkern.kernels.tensors import slab_rows


class Teacher(NamedTuple):
    inputs: Inputs
    transform: Transform


class Slab(NamedTuple):
    """A few tokens, as a `RowFormula` gets them. Logits are transformed, and fp32 or wider."""

    logits: Tensor
    teacher_logits: Tensor  # with no columns if there is no teacher
    targets: Tensor
    positions: Tensor  # in the flat batch


# Gives each token's loss, and then any more per-token results, which have no gradient.
RowFormula = Callable[[Slab], Sequence[Tensor]]


class RowwiseHead(LibraryHead):
    """The matmuls of such a loss. A subclass supplies `_row_losses`."""

    def __init__(
        self,
        inputs: Inputs,
        dtype: torch.dtype,
        transform: Transform,
        teacher: Teacher | None,
        output_names: tuple[str, ...],
    ) -> None:
        super().__init__(inputs, dtype, transform, reference)
        self.output_names, self.can_factor = output_names, True
        self.teacher = None
        if teacher:
            self.teacher = LibraryHead(teacher.inputs, dtype, teacher.transform, reference)
            self.columns += -self.vocab % 64 + self.vocab  # its logits follow the student's

    def score(self, rows: Rows, block: Tensor, form: Form, *, again: bool) -> ScoredChunk:
        hidden, logits, teacher_logits = self._hidden(rows), block[:, : self.vocab], block[:, :0]
        matmuls.project(hidden, self.weight, self.bias, logits)
        if teacher := self.teacher:
            teacher_logits = block[:, -self.vocab :]
            matmuls.project(teacher._hidden(rows), teacher.weight, teacher.bias, teacher_logits)
        results, scales = self._row_losses(rows, logits, teacher_logits, form != "none")
        if rows.holes:
            results = results.where(rows.targets[:, None] >= 0, 0)
        return ScoredChunk(form, hidden, logits, scales, results, results.T[2:].unbind())

    def backward(
        self,
        rows: Rows,
        chunk: ScoredChunk,
        logprob_grad: Tensor,
        entropy_grad: Tensor | None,
        grads: Gradients,
    ) -> None:
        count = len(rows.targets)
        factor = (logprob_grad * chunk.picked[:count])[:, None]
        self._add_gradients(rows, chunk.hidden[:count], chunk.block[:count], factor, grads)

    def _row_losses(
        self, rows: Rows, logits: Tensor, teacher_logits: Tensor, derive: bool
    ) -> tuple[Tensor, Tensor]:
        """The [n, outputs] results, and a scale a row.

        With `derive`, `logits` is overwritten so that dLoss/dlogits = scale * logits.
        """
        raise NotImplementedError


class FormulaHead(RowwiseHead):
    """Runs a PyTorch formula and its autograd on a slab at a time, on any device."""

    def __init__(
        self,
        inputs: Inputs,
        dtype: torch.dtype,
        transform: Transform,
        teacher: Teacher | None,
        output_names: tuple[str, ...],
        formula: RowFormula,
    ) -> None:
        super().__init__(inputs, dtype, transform, teacher, output_names)
        self.formula = formula
        self.positions = torch.arange(len(self.hidden), device=self.hidden.device)

    def _row_losses(
        self, rows: Rows, logits: Tensor, teacher_logits: Tensor, derive: bool
    ) -> tuple[Tensor, Tensor]:
        results = logits.new_empty(len(logits), len(self.output_names), dtype=self.wide)
        scales, positions = torch.ones_like(results[:, 0]), self.positions[rows.positions]
        targets, step = rows.targets.clamp(0, self.vocab - 1), slab_rows(self.vocab, logits.device)
        for start in range(0, len(logits), step):
            at = slice(start, start + step)
            taught = teacher_logits[at].to(self.wide)
            taught = self.teacher.transform.apply(taught) if self.teacher else taught
            with torch.set_grad_enabled(derive):
                leaf = logits[at].to(self.wide).detach().requires_grad_(derive)
                slab = Slab(self.transform.apply(leaf), taught, targets[at], positions[at])
                outputs = self.formula(slab)
                total = outputs[0].sum()
            results[at] = torch.stack([output.detach().to(self.wide) for output in outputs], 1)
            if derive:
                (grad,) = torch.autograd.grad(total, leaf)
                grad = grad.where(rows.targets[at, None] >= 0, 0) if rows.holes else grad
                if self.dtype == torch.float16:
                    scales[at] = grad.abs().amax(1).clamp(min=1e-30)
                    grad = grad / scales[at, None]
                logits[at] = grad
        return results, scales
