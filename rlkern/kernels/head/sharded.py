"""A head whose vocabulary is split over ranks. No rank ever holds the whole head.

Each rank scores its own columns. Six numbers a token then join the ranks' softmaxes.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rlkern.kernels.head.contract import Form, RowKernels, Rows, ScoredChunk, Transform
from rlkern.kernels.head.gradients import Inputs
from rlkern.kernels.head.library import LibraryHead


class Shard(NamedTuple):
    """The ids from `start` on that this rank holds."""

    group: Any
    start: int
    vocab: int
    widest: int  # the same on every rank, so that all cut the same chunks

    def gathered(self, tensor: Tensor) -> Tensor:
        parts = [torch.empty_like(tensor) for _ in range(self.group.size())]
        dist.all_gather(parts, tensor.contiguous(), self.group)
        return torch.stack(parts)


class ShardedHead(LibraryHead):
    def __init__(
        self,
        inputs: Inputs,
        dtype: torch.dtype,
        transform: Transform,
        row_kernels: RowKernels,
        shard: Shard,
    ) -> None:
        super().__init__(inputs, dtype, transform, row_kernels)
        self.shard, self.vocab, self.columns = shard, shard.vocab, shard.widest
        self.can_factor = False  # the target's entry of E needs the other ranks' sums

    def score(self, rows: Rows, block: Tensor, form: Form, *, again: bool) -> ScoredChunk:
        columns, owned = self._local(rows.targets)
        block = block[:, : len(self.weight)]
        chunk = super().score(rows._replace(targets=columns), block, form, again=again)
        return chunk._replace(stats=self._joined(chunk.stats, owned))

    def _local(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's target column here (0 if it is on another rank), and whether it is here."""
        columns = targets - self.shard.start
        owned = (columns >= 0) & (columns < len(self.weight))
        return columns * owned, owned

    def _joined(self, stats: Tensor, owned: Tensor) -> Tensor:
        """The statistics of the whole softmax, about this rank's own shift."""
        ranks = self.shard.gathered(torch.cat([stats, owned[:, None]], 1)).double()
        logprob, entropy, shift, total, _, owner = ranks.unbind(2)
        mass = shift * self.transform.outer + total.log()
        whole = mass.logsumexp(0)
        share, owner = mass - whole, owner.bool()
        # Against the target's own rank, so that a confident token keeps its precision.
        others = (mass - mass.where(owner, 0).sum(0)).masked_fill(owner, -torch.inf).logsumexp(0)
        logprob = logprob.where(owner, 0).sum(0) - torch.logaddexp(others, torch.zeros_like(others))
        entropy, rank = (share.exp() * (entropy - share)).sum(0), self.shard.group.rank()
        log_total = whole - shift[rank] * self.transform.outer
        columns = [logprob, entropy, shift[rank], log_total.exp(), log_total - entropy]
        return torch.stack(columns, 1).to(stats.dtype)

    def _logit_grad(
        self, logits: Tensor, targets: Tensor, picked: Tensor, stats: Tensor, *upstream: Tensor
    ) -> Tensor:
        columns, owned = self._local(targets)
        out = super()._logit_grad(logits, columns, picked, stats, *upstream)
        # Column 0 only stood in for a target on another rank. This gives it its plain gradient.
        pair, second = picked[:, None].repeat(1, 2), torch.ones_like(columns)
        logprob_grad, entropy_grad = upstream
        self.row_kernels.gradient(
            pair, second, picked, self.transform, stats, logprob_grad, entropy_grad, pair
        )
        out[:, 0] = out[:, 0].where(owned, pair[:, 0])
        return out
