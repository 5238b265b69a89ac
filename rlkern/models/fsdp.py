"""Shards a model's weights over the ranks with FSDP2."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rlkern.models.layers import decoder_layers


class Root(nn.Module):
    """A call during which FSDP has the embeddings and the head whole."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def shard(root: Root, device: torch.device, dtype: torch.dtype) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for layer in decoder_layers(root.model):
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    fully_shard(root, mesh=mesh)
