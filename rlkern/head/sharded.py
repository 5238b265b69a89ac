"""A head whose vocabulary is split over ranks, as a DTensor. No rank ever holds the whole head.

Each rank scores its own columns. Six numbers a token then join the ranks' softmaxes, and the
gradient of the hidden states is summed once.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rlkern.head.checks import is_sharded
from rlkern.kernels.head.contract import RowKernels, Transform
from rlkern.options import InputError


class Shard(NamedTuple):
    group: Any
    start: int
    size: int
    vocab: int
    widest: int  # the same on every rank, so that all cut the same chunks

    def gathered(self, tensor: Tensor) -> Tensor:
        parts = [torch.empty_like(tensor) for _ in range(self.group.size())]
        dist.all_gather(parts, tensor.contiguous(), self.group)
        return torch.stack(parts)

    def local(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's target column here (0 if it is on another rank), and whether it is here."""
        owned = (targets >= self.start) & (targets < self.start + self.size)
        return (targets - self.start) * owned, owned

    def joined(self, stats: Tensor, owned: Tensor, transform: Transform) -> Tensor:
        """The statistics of the whole softmax, about this rank's own shift."""
        ranks = self.gathered(torch.cat([stats, owned[:, None]], 1)).double()
        logprob, entropy, shift, total, _, owner = ranks.unbind(2)
        mass = shift * transform.outer + total.log()
        whole = mass.logsumexp(0)
        share, owner = mass - whole, owner.bool()
        # Against the target's own rank, so that a confident token keeps its precision.
        others = (mass - mass.where(owner, 0).sum(0)).masked_fill(owner, -torch.inf).logsumexp(0)
        logprob = logprob.where(owner, 0).sum(0) - torch.logaddexp(others, torch.zeros_like(others))
        entropy, rank = (share.exp() * (entropy - share)).sum(0), self.group.rank()
        log_total = whole - shift[rank] * transform.outer
        columns = [logprob, entropy, shift[rank], log_total.exp(), log_total - entropy]
        return torch.stack(columns, 1).to(stats.dtype)

    def gradient(
        self,
        kernels: RowKernels,
        logits: Tensor,
        targets: Tensor,
        picked: Tensor,
        transform: Transform,
        stats: Tensor,
        logprob_grad: Tensor,
        entropy_grad: Tensor,
        out: Tensor,
    ) -> None:
        """`RowKernels.gradient` on this rank's columns, for targets in the whole vocabulary."""
        columns, owned = self.local(targets)
        shared = (picked, transform, stats, logprob_grad, entropy_grad)
        kernels.gradient(logits, columns, *shared, out)
        # Column 0 only stood in for a target on another rank. This gives it its plain gradient.
        pair = picked[:, None].repeat(1, 2)
        kernels.gradient(pair, torch.ones_like(columns), *shared, pair)
        out[:, 0] = out[:, 0].where(owned, pair[:, 0])


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None


def localize(hidden: Any, weight: Any, bias: Any) -> tuple[Tensor, Tensor, Tensor | None, Shard]:
    """This rank's plain tensors, linked by autograd to the distributed ones."""
    mesh = weight.device_mesh
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and not (
            is_sharded(tensor)
            and tensor.device_mesh == mesh
            and [str(place) for place in tensor.placements] == ["S(0)"]
        ):
            raise InputError(f"{name} must be a DTensor with Shard(0) on one mesh of one dimension")
    if is_sharded(hidden):
        if not all(place.is_replicate() for place in hidden.placements):
            raise InputError(f"hidden must be replicated, not {hidden.placements}")
        hidden = hidden.to_local()
    step, local = -(-len(weight) // mesh.size()), weight.to_local()
    if step * (mesh.size() - 1) >= len(weight):
        raise InputError(f"weight has {len(weight)} rows, which leaves a rank with none")
    shard = Shard(mesh.get_group(), step * mesh.get_local_rank(), len(local), len(weight), step)
    return (
        _SumGradient.apply(hidden, shard.group),
        local,
        bias if bias is None else bias.to_local(),
        shard,
    )


def check_same_batch(shard: Shard, hidden: Tensor, targets: Tensor, scored: Tensor) -> None:
    """FSDP's parameters are DTensors too, but there each rank has a batch of its own."""
    places = torch.arange(1, targets.numel() + 1, device=targets.device).view(targets.shape)
    size = hidden.detach().where(scored[..., None], 0).abs().sum(dtype=torch.float64)
    sums = shard.gathered(torch.stack([((targets + 1) * places * scored).sum().double(), size]))
    if not ((sums[:, 0] == sums[0, 0]) & sums[:, 1].isclose(sums[0, 1], equal_nan=True)).all():
        raise InputError(
            "weight is sharded by vocabulary, so hidden and targets must be the same on every "
            "rank. Under FSDP, use model_logprobs, or call rlkern inside the head's forward"
        )
