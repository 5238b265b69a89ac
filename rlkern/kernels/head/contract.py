"""What a `HeadKernel` does for a chunk of tokens, and `RowKernels` for rows of logits.

For a row z with target y, let u be the transformed logits and E = exp(u - s) for a shift s. The
shift is u[y] where that cannot overflow, and then log p(y) = -log1p(sum of the other E), which
keeps its precision however confident the row is.

`logits` is [n, V] or [B, L, V], with unit stride along V. `targets` is int64 [n]; a row whose
target is outside [0, V) is never read and gives zeros. `picked` [n] holds each row's target
logit, which the caller may know more precisely than the row does.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from rlkern.kernels.head.gradients import Gradients

# The columns of the [n, 5] result of `score`. Backward needs the last three: the shift as a value
# of `Transform.level`, the sum of E, and the mean of u - s under the softmax.
LOGPROB, ENTROPY, SHIFT, TOTAL, MEAN = range(5)

# What a chunk's block holds after scoring. "factored": E, and dLoss/dz = v * E for a number v a
# row, so the backward matmuls need no further pass. "logits": z, which a second pass turns into
# dLoss/dz, as the entropy's gradient needs. "none": nothing that is used again.
Form = Literal["factored", "logits", "none"]


class Transform(NamedTuple):
    """u = outer * tanh(inner * z), or u = outer * z when `inner` is 0."""

    inner: float
    outer: float

    @staticmethod
    def of(logit_scale: float, softcap: float | None, temperature: float) -> "Transform":
        if softcap is None:
            return Transform(0.0, float(logit_scale / temperature))
        return Transform(float(logit_scale / softcap), float(softcap / temperature))

    @property
    def gain(self) -> float:
        """du/dz at z = 0."""
        return self.inner * self.outer if self.inner else self.outer

    def level(self, logits: Tensor) -> Tensor:
        return torch.tanh(logits * self.inner) if self.inner else logits

    def apply(self, logits: Tensor) -> Tensor:
        return self.level(logits) if self.outer == 1 else self.level(logits) * self.outer


class RowKernels(Protocol):
    def score(
        self,
        logits: Tensor,
        targets: Tensor,
        picked: Tensor,
        transform: Transform,
        *,
        exponentiate: bool = False,
    ) -> Tensor:
        """Returns the [n, 5] statistics.

        With `exponentiate`, `logits` (2-D, not fp16) is overwritten so that
        d log p(y) / dz = logits * -gain / TOTAL. The target's entry is the largest, so TOTAL
        takes on its rounding error, which then cancels.
        """

    def gradient(
        self,
        logits: Tensor,
        targets: Tensor,
        picked: Tensor,
        transform: Transform,
        stats: Tensor,
        logprob_grad: Tensor,
        entropy_grad: Tensor,
        out: Tensor,
    ) -> None:
        """Writes dLoss/dz to `out` [n, V], which may be `logits`."""


class Rows(NamedTuple):
    """The tokens of one chunk."""

    positions: Tensor | slice  # in the flat batch
    targets: Tensor
    holes: bool  # whether some targets may be -100


class ScoredChunk(NamedTuple):
    """What `HeadKernel.score` leaves for `backward`."""

    form: Form
    hidden: Tensor
    block: Tensor
    picked: Tensor  # a number a row, which `backward` needs
    stats: Tensor  # its first columns are the first outputs
    summaries: Sequence[Tensor] = ()

    def outputs(self) -> Tensor:
        """A row for each of `HeadKernel.output_names`."""
        scores = self.stats[:, LOGPROB : ENTROPY + 1].T
        return torch.vstack([scores, *self.summaries]) if self.summaries else scores


class HeadKernel(Protocol):
    """The head's arithmetic for one chunk of tokens, bound to one call's inputs.

    The chunk loop decides which tokens go together, and owns the block that logits are written
    to. So a new way to compute the head is a new class here, and needs no change there.
    """

    output_names: tuple[str, ...]  # of the per-token results; `logprob_grad` is for the first
    dtype: torch.dtype  # of the matmuls and the block
    vocab: int
    columns: int  # of the block
    can_factor: bool  # whether it has the factored form

    def score(self, rows: Rows, block: Tensor, form: Form, *, again: bool) -> ScoredChunk:
        """A chunk that is scored `again` is only for `backward`, and has no outputs."""

    def backward(
        self,
        rows: Rows,
        chunk: ScoredChunk,
        logprob_grad: Tensor,
        entropy_grad: Tensor | None,
        grads: Gradients,
    ) -> None:
        """Adds the gradients of `rows`, the first of `chunk`, to `grads`. It uses `chunk` up."""


def row_layout(logits: Tensor) -> tuple[int, int, int]:
    """(length, batch stride, row stride): row r is at [r // length, r % length]."""
    if logits.dim() == 2:
        return 1, logits.stride(0), 0
    return logits.shape[1], logits.stride(0), logits.stride(1)
