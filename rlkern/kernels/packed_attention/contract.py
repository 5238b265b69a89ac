"""What a kernel of packed attention is given, and what it returns."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Layout(NamedTuple):
    """Cuts the queries into spans, and lists the keys of each span.

    A span's queries are the last tokens of its keys, and attend causally. Many spans may list one
    key, which is how a prefix is shared.
    """

    keys: Tensor  # [gathered]: rows of k and v, span after span
    starts: Tensor  # [2, spans + 1] int32: where each span starts in q, and in `keys`
    host_starts: Tensor  # the same on the CPU, so that reading it never waits for the device

    @staticmethod
    def of(keys: Tensor, query_counts: Sequence[int], key_counts: Sequence[int]) -> "Layout":
        starts = [list(accumulate(counts, initial=0)) for counts in (query_counts, key_counts)]
        host = torch.tensor(starts, dtype=torch.int32, device="cpu")
        return Layout(keys, host.to(keys.device, non_blocking=True), host)

    def spans(self) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        """The start and end of each span in q, and in `keys`."""
        return zip(*map(pairwise, self.host_starts.tolist()), strict=True)


class Scoring(NamedTuple):
    scale: float
    window: int = 0  # the keys that a query sees, its own included; 0 is all
    softcap: float = 0.0  # 0 is none


class Kernel(Protocol):
    """q is [N, heads, D]. k and v are [rows, key heads, D], and are gathered only for a moment."""

    name: str

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp of each query's scores as [heads, N]."""

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        layout: Layout,
        scoring: Scoring,
        sums: Tensor,
    ) -> Tensor:
        """Returns q's gradient, and adds those of k and v to `sums`, [2, rows, key heads, D].

        The probabilities are exp(score - lse), so `out` and `lse` may include a sink.
        """


def add_key_grads(sums: Tensor, keys: Tensor, dk: Tensor, dv: Tensor) -> None:
    """A shared key's gradient is a sum over its spans, which must not be kept in 16 bits."""
    for total, grad in zip(sums, (dk, dv), strict=True):
        total.index_add_(0, keys, grad.to(total.dtype))
