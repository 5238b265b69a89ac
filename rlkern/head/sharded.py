"""Takes a DTensor head apart for `ShardedHead`. The gradient of `hidden` is summed once."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlkern.head.checks import is_sharded
from rlkern.kernels.head.sharded import Shard
from rlkern.options import InputError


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
    step = -(-len(weight) // mesh.size())
    if step * (mesh.size() - 1) >= len(weight):
        raise InputError(f"weight has {len(weight)} rows, which leaves a rank with none")
    shard = Shard(mesh.get_group(), step * mesh.get_local_rank(), len(weight), step)
    bias = None if bias is None else bias.to_local()
    return _SumGradient.apply(hidden, shard.group), weight.to_local(), bias, shard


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
