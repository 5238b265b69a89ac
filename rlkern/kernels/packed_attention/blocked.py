"""Packed attention a block of queries at a time, so that memory is linear in length.

`Blocked` is the reference and runs anywhere. Its subclasses give each batch of blocks to a fused
kernel of PyTorch's. There, tensors are [blocks, heads, tokens, D].
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlkern.kernels.packed_attention.blocks import batches
from rlkern.kernels.packed_attention.contract import Layout, Scoring, add_key_grads
from rlkern.kernels.tensors import score_dtype

_aten = torch.ops.aten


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
        for batch in batches(layout, scoring.window, q):
            keys = layout.keys[batch.keys]
            block = [batch.take(q, batch.queries), batch.take(k, keys), batch.take(v, keys)]
            block_out, block_lse = self.attend(block, batch.mask, scoring)
            batch.put(out, block_out)
            batch.put(lse.T, block_lse)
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
        for batch in batches(layout, scoring.window, q):
            rows, keys = batch.queries, layout.keys[batch.keys]
            block = list(map(batch.take, (grad, q, k, v, out), (rows, rows, keys, keys, rows)))
            block_dq, dk, dv = self.gradients(block, batch.take(lse.T, rows), batch.mask, scoring)
            batch.put(dq, block_dq)
            add_key_grads(sums, keys, *(g.transpose(1, 2).flatten(0, 1) for g in (dk, dv)))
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


def _aligned(mask: Tensor, q: Tensor) -> Tensor:
    """The memory-efficient kernel wants a mask for each head, with aligned rows."""
    keys = mask.shape[3]
    rows = mask.new_zeros(*mask.shape[:3], keys + -keys % 16)[..., :keys]
    return rows.copy_(mask).expand(-1, q.shape[1], -1, -1)


class MemoryEfficient(Blocked):
    """For what flash attention refuses on a GPU: fp32, cards before Ampere, heads over 256."""

    name = "PyTorch's memory-efficient attention"

    def attend(self, block: list[Tensor], mask: Tensor, scoring: Scoring) -> list[Tensor]:
        q, k, v = block[0], *_per_query_head(*block)
        out, lse, *_ = _aten._scaled_dot_product_efficient_attention(
            q, k, v, _aligned(mask, q), True, scale=scoring.scale
        )
        return [out, lse[..., : q.shape[2]]]

    def gradients(
        self, block: list[Tensor], lse: Tensor, mask: Tensor, scoring: Scoring
    ) -> list[Tensor]:
        grad, q, grouped_k, grouped_v, out = block
        k, v = _per_query_head(q, grouped_k, grouped_v)
        mask = _aligned(mask, q)
        lse = pad(lse, (0, -lse.shape[2] % 32), value=torch.inf).contiguous()  # as forward left it
        no_seed = torch.empty((), dtype=torch.long, device="cpu")
        wanted = [True, True, True, False]
        dq, dk, dv, _ = _aten._scaled_dot_product_efficient_attention_backward(
            grad, q, k, v, mask, out, lse, no_seed, no_seed, 0.0, wanted, scale=scoring.scale
        )
        return [dq, *_per_key_head(grouped_k, dk, dv)]
