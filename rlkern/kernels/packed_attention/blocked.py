"""Packed attention a block of queries at a time, so that memory is linear in length.

`Blocked` is the reference and runs anywhere. Its subclasses give each block to a fused kernel of
PyTorch's. Within a block, tensors are [1, heads, tokens, D].
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlkern.kernels.packed_attention.contract import Layout, Scoring, add_key_grads
from rlkern.kernels.tensors import score_dtype

_QUERIES = 256
_aten = torch.ops.aten


def _blocks(layout: Layout, window: int, like: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each block's queries, the rows of the keys that any of them sees, and an additive mask."""
    for (start, end), (key_start, key_end) in layout.spans():
        # A block computes its masked corners too. On a CPU that costs more than more blocks do.
        small = like.is_cpu and (window or key_end - key_start) <= 2 * _QUERIES
        size = -(-_QUERIES // 4) if small else _QUERIES
        for first in range(start, end, size):
            count = min(size, end - first)
            last_key = key_end - (end - first - count)
            seen = min(last_key - key_start, count + window - 1 if window else last_key)
            # The memory-efficient kernel wants aligned rows.
            hidden = like.new_full((count, -(-seen // 16) * 16), -torch.inf)
            mask = hidden.triu(seen - count + 1)
            if window:
                mask += hidden.tril_(seen - count - window)
            keys = layout.keys[last_key - seen : last_key]
            yield slice(first, first + count), keys, mask[None, None, :, :seen]


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor[None].transpose(1, 2) for tensor in tensors]


def _per_query_head(q: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in tensors]


def _per_key_head(k: Tensor, *grads: Tensor) -> list[Tensor]:
    return [g.unflatten(1, (k.shape[1], -1)).sum(2, dtype=score_dtype(g.dtype)) for g in grads]


def _scores(q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
    scores = (q @ k.mT).to(score_dtype(q.dtype)).mul_(scoring.scale)
    if scoring.softcap:
        scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    return scores


class Blocked:
    name = "matmul and softmax"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[1], len(q), dtype=score_dtype(q.dtype))
        for rows, keys, mask in _blocks(layout, scoring.window, q):
            block = _heads_first(q[rows], k.index_select(0, keys), v.index_select(0, keys))
            block_out, block_lse = self.attend(block, mask, scoring)
            out[rows], lse[:, rows] = block_out[0].transpose(0, 1), block_lse[0]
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
        dq = q.new_empty(q.shape)
        for rows, keys, mask in _blocks(layout, scoring.window, q):
            gathered = k.index_select(0, keys), v.index_select(0, keys)
            block = _heads_first(grad[rows], q[rows], *gathered, out[rows])
            grads = self.gradients(block, lse[None, :, rows], mask, scoring)
            dq[rows], dk, dv = (block_grad[0].transpose(0, 1) for block_grad in grads)
            add_key_grads(sums, keys, dk, dv)
        return dq

    def attend(self, block: list[Tensor], mask: Tensor, scoring: Scoring) -> list[Tensor]:
        q, k, v = block[0], *_per_query_head(*block)
        scores = _scores(q, k, scoring).add_(mask)
        return [scores.softmax(3).to(v.dtype) @ v, scores.logsumexp(3)]

    def gradients(
        self, block: list[Tensor], lse: Tensor, mask: Tensor, scoring: Scoring
    ) -> list[Tensor]:
        grad, q, grouped_k, grouped_v, out = block
        k, v = _per_query_head(q, grouped_k, grouped_v)
        scores = _scores(q, k, scoring)
        probs = (scores + mask).sub_(lse[..., None]).exp_()
        mean = (grad.to(lse.dtype) * out).sum(3, keepdim=True)
        dscores = ((grad @ v.mT) - mean).mul_(probs).mul_(scoring.scale)
        if scoring.softcap:
            dscores *= 1 - scores.div_(scoring.softcap).square_()
        dscores, probs = dscores.to(q.dtype), probs.to(q.dtype)
        return [dscores @ k, *_per_key_head(grouped_k, dscores.mT @ q, probs.mT @ grad)]


class CpuFlash(Blocked):
    name = "PyTorch's flash attention for CPUs"

    def attend(self, block: list[Tensor], mask: Tensor, scoring: Scoring) -> list[Tensor]:
        return _aten._scaled_dot_product_flash_attention_for_cpu(
            *block, attn_mask=mask, scale=scoring.scale
        )

    def gradients(
        self, block: list[Tensor], lse: Tensor, mask: Tensor, scoring: Scoring
    ) -> list[Tensor]:
        return _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *block, lse, 0.0, False, attn_mask=mask, scale=scoring.scale
        )


class MemoryEfficient(Blocked):
    """For what flash attention refuses on a GPU: fp32, cards before Ampere, heads over 256."""

    name = "PyTorch's memory-efficient attention"

    def attend(self, block: list[Tensor], mask: Tensor, scoring: Scoring) -> list[Tensor]:
        q, k, v = block[0], *_per_query_head(*block)
        out, lse, *_ = _aten._scaled_dot_product_efficient_attention(
            q, k, v, mask.expand(-1, q.shape[1], -1, -1), True, scale=scoring.scale
        )
        return [out, lse[..., : q.shape[2]]]

    def gradients(
        self, block: list[Tensor], lse: Tensor, mask: Tensor, scoring: Scoring
    ) -> list[Tensor]:
        grad, q, grouped_k, grouped_v, out = block
        k, v = _per_query_head(q, grouped_k, grouped_v)
        mask = mask.expand(-1, q.shape[1], -1, -1)
        lse = pad(lse, (0, -lse.shape[2] % 32), value=torch.inf).contiguous()  # as forward left it
        no_seed = torch.empty((), dtype=torch.long, device="cpu")
        wanted = [True, True, True, False]
        dq, dk, dv, _ = _aten._scaled_dot_product_efficient_attention_backward(
            grad, q, k, v, mask, out, lse, no_seed, no_seed, 0.0, wanted, scale=scoring.scale
        )
        return [dq, *_per_key_head(grouped_k, dk, dv)]
