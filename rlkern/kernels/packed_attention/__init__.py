"""Causal attention over sequences that lie end to end and share prefixes, as one custom op.

The op saves only its inputs and outputs, and gathers the shared keys again in backward. To
`torch.compile` it is opaque, so one graph serves every layout.
"""

from typing import Any

import torch
from torch import Tensor

from rlkern.kernels.packed_attention.contract import Kernel, Layout, Scoring
from rlkern.kernels.packed_attention.selection import select
from rlkern.kernels.tensors import score_dtype

__all__ = ["Layout", "Scoring", "packed_attention", "select"]


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, layout: Layout, scoring: Scoring
) -> Tensor:
    """q is [N, heads, D], and k and v are [rows, key heads, D], all of one dtype.

    `sinks`, [heads], are logits that join each softmax and have no value.
    """
    return _forward(q, k, v, sinks, *layout, *scoring)[0]


def _kernel(q: Tensor, k: Tensor, scoring: Scoring) -> Kernel:
    shape = q.shape[1], k.shape[1], q.shape[2]
    return select(q.device, q.dtype, shape, scoring.window > 0, scoring.softcap > 0)


def _dense_heads(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


@torch.library.custom_op("rlkern::packed_attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    keys: Tensor,
    starts: Tensor,
    host_starts: Tensor,
    scale: float,
    window: int,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    layout, scoring = Layout(keys, starts, host_starts), Scoring(scale, window, softcap)
    out, lse = _kernel(q, k, scoring).forward(_dense_heads(q), k, v, layout, scoring)
    if sinks is not None:
        with_sinks = lse.logaddexp(sinks[:, None].to(lse.dtype))
        out, lse = out.mul_((lse - with_sinks).exp_().T[..., None]), with_sinks
    return out.contiguous(), lse.contiguous()


@_forward.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=score_dtype(q.dtype))


@torch.library.custom_op("rlkern::packed_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    keys: Tensor,
    starts: Tensor,
    host_starts: Tensor,
    scale: float,
    window: int,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    layout, scoring = Layout(keys, starts, host_starts), Scoring(scale, window, softcap)
    sums = k.new_zeros(2, *k.shape, dtype=lse.dtype)
    inputs = grad.contiguous(), _dense_heads(q), k, v, out, lse
    return _kernel(q, k, scoring).backward(*inputs, layout, scoring, sums).contiguous(), sums


@_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(2, *k.shape, dtype=score_dtype(k.dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:7], *output)
    ctx.scoring = inputs[7:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, sinks, *layout, out, lse = ctx.saved_tensors
    dq, sums = _backward(grad, q, k, v, out, lse, *layout, *ctx.scoring)
    dsinks = None
    if ctx.needs_input_grad[3]:
        mean = (grad.to(lse.dtype) * out).sum(2).T
        dsinks = -((sinks[:, None] - lse).exp() * mean).sum(1).to(sinks.dtype)
    return dq, *sums.to(k.dtype), dsinks, *[None] * 6


_forward.register_autograd(_gradients, setup_context=_save)
