"""Packed attention in one call of a variable-length flash kernel, on a GPU."""

from typing import Any

import torch
from torch import Tensor

from rlkern.kernels.packed_attention.contract import Layout, Scoring, add_key_grads


def _gathered(k: Tensor, v: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    return k.index_select(0, layout.keys), v.index_select(0, layout.keys)


def _bounds(layout: Layout) -> tuple[Any, ...]:
    """The starts of the queries and of the keys, and the most of each in a span."""
    return *layout.starts, *layout.host_starts.diff().amax(1).tolist()


def _options(scoring: Scoring) -> dict[str, Any]:
    return {"window_size_left": scoring.window - 1, "window_size_right": 0}


class TorchFlash:
    """The two calls behind `torch.nn.attention.varlen`, whose autograd would keep the gather."""

    name = "PyTorch's flash attention"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        inputs = q, *_gathered(k, v, layout), *_bounds(layout)
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            *inputs, 0.0, True, False, scale=scoring.scale, **_options(scoring)
        )
        return out, lse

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
        inputs = grad, q, *_gathered(k, v, layout), out, lse, *_bounds(layout)
        no_dropout = 0.0, True, q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
        dq, dk, dv = torch.ops.aten._flash_attention_backward(
            *inputs, *no_dropout, scale=scoring.scale, **_options(scoring)
        )
        add_key_grads(sums, layout.keys, dk, dv)
        return dq


class FlashAttn:
    """The flash-attn package, from 2.7. It has a softcap, and kernels for ROCm."""

    name = "flash-attn"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        from flash_attn.flash_attn_interface import _flash_attn_varlen_forward

        inputs = q, *_gathered(k, v, layout), *_bounds(layout)
        out, lse, *_ = _flash_attn_varlen_forward(
            *inputs, 0.0, scoring.scale, True, softcap=scoring.softcap, **_options(scoring)
        )
        return out, lse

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
        from flash_attn.flash_attn_interface import _flash_attn_varlen_backward

        k, v = _gathered(k, v, layout)
        dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
        inputs = grad, q, k, v, out, lse, dq, dk, dv, *_bounds(layout), 0.0, scoring.scale, True
        options = {"softcap": scoring.softcap, "alibi_slopes": None, "deterministic": False}
        _flash_attn_varlen_backward(*inputs, **options, **_options(scoring))
        add_key_grads(sums, layout.keys, dk, dv)
        return dq
