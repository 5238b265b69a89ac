"""What every back end computes on rows of logits.

For a row z with target y, let u be the transformed logits and E = exp(u - s) for a shift s. The
shift is u[y] where that cannot overflow, and then log p(y) = -log1p(sum of the other E), which
keeps its precision however confident the row is.

`logits` is [n, V] or [B, L, V], with unit stride along V. `targets` is int64 [n]; a row whose
target is outside [0, V) is never read and gives zeros. `picked` [n] holds each row's target
logit, which the caller may know more precisely than the row does.
"""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

# The columns of the [n, 5] result of `score`. Backward needs the last three: the shift as a value
# of `Transform.level`, the sum of E, and the mean of u - s under the softmax.
LOGPROB, ENTROPY, SHIFT, TOTAL, MEAN = range(5)


# What a chunk's buffer holds after scoring: E, the logits, or nothing that is used again.
Form = Literal["factored", "logits", "none"]


class Tile(NamedTuple):
    """The launch shape of the Triton product."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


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


def row_layout(logits: Tensor) -> tuple[int, int, int]:
    """(length, batch stride, row stride): row r is at [r // length, r % length]."""
    if logits.dim() == 2:
        return 1, logits.stride(0), 0
    return logits.shape[1], logits.stride(0), logits.stride(1)
