"""Matmuls with a few gathered rows, in PyTorch. `triton.py` gives the formulas."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from rlkern.kernels.tensors import score_dtype, slab_rows


def dots(hidden: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    """[N, K] in fp32. The entries of negative ids hold no meaning."""
    wide, (count, size) = score_dtype(hidden.dtype), ids.shape
    out = hidden.new_empty(count, size, 1, dtype=wide)
    step = slab_rows(size * hidden.shape[1], hidden.device)
    for x, chosen, part in zip(hidden.split(step), ids.split(step), out.split(step), strict=True):
        rows = weight.index_select(0, chosen.clamp(min=0).flatten()).unflatten(0, chosen.shape)
        torch.bmm(x.to(wide)[:, None], rows.to(wide).mT, out=part.view(len(x), 1, size))
    return out[..., 0]


def bag_sums(
    source: Tensor, index: Tensor, coefficients: Tensor, offsets: Tensor, dtype: torch.dtype
) -> Tensor:
    """Bag b holds entries offsets[b] to offsets[b + 1], from 0 on. Negative ones weigh 0."""
    table = source.to(torch.promote_types(source.dtype, dtype)).contiguous()
    weights = coefficients.to(table.dtype)
    return embedding_bag(
        index.clamp(min=0), table, offsets[:-1], mode="sum", per_sample_weights=weights
    ).to(dtype)
