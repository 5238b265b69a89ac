"""Runs a transformers model on one row of tokens with no padding, where sequences share prefixes.

Every layer but attention treats tokens alike, wherever they stand. So only attention is replaced,
through transformers' own interface: a segment's queries see the keys of its whole sequence.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rlkern.kernels.tensors import autocast_dtype
from rlkern.models.prefixes import Segment

IMPLEMENTATION = "rlkern_packed"
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]  # q, k and v as [N, heads, D]; the scale
_HARMLESS = ("position_ids", "cache_position")


class CannotPackError(Exception):
    """The model's attention does more than a causal softmax."""


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    extra = any(isinstance(own, Tensor) for name, own in options.items() if name not in _HARMLESS)
    if extra or attention_mask is not None or options.get("softcap") or k.shape != v.shape:
        raise CannotPackError
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    rows = (own.squeeze(0).transpose(0, 1) for own in (q, k, v))
    return options["rlkern_attend"](*rows, scale)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


def run_packed(body: Any, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """The last hidden state of each of `ids`, [N, H]."""
    body.config._attn_implementation = IMPLEMENTATION
    out = body(
        input_ids=ids[None], position_ids=positions[None], use_cache=False, rlkern_attend=attend
    )
    return out.last_hidden_state.squeeze(0)


@cache
def _flash() -> Callable[..., Tensor]:
    """Variable-length causal attention, where each query block is the end of its key block."""
    if find_spec("flash_attn"):
        from flash_attn import flash_attn_varlen_func

        return lambda *inputs, scale: flash_attn_varlen_func(
            *inputs, softmax_scale=scale, causal=True
        )
    from inspect import signature

    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 takes grouped keys unasked.
    grouped = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}
    return lambda *inputs, scale: varlen_attn(*inputs, scale=scale, window_size=(-1, 0), **grouped)  # type: ignore[arg-type,return-value]


def on_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """A copy that does not wait for the device."""
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


class Packing:
    """Segments end to end. Their paths number the rows of the keys that `attend` is given."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.new = [len(segment.tokens) for segment in segments]
        self.whole = [len(segment.path) for segment in segments]
        self.ids = on_device(np.concatenate([segment.tokens for segment in segments]), device)
        spans = [
            np.arange(whole - new, whole) for new, whole in zip(self.new, self.whole, strict=True)
        ]
        self.positions = on_device(np.concatenate(spans), device)
        self.keys = on_device(np.concatenate([segment.path for segment in segments]), device)

    @cached_property
    def _bounds(self) -> tuple[Any, ...]:
        starts = [list(accumulate(own, initial=0)) for own in (self.new, self.whole)]
        return *on_device(starts, self.ids.device, torch.int32), max(self.new), max(self.whole)

    @cached_property
    def _masks(self) -> list[Tensor | None]:
        return [
            None
            if new == whole
            else torch.ones(new, whole, dtype=torch.bool, device=self.ids.device).tril(whole - new)
            for new, whole in zip(self.new, self.whole, strict=True)
        ]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        dtype, depth = autocast_dtype(v), q.shape[2]
        # A shared key's gradient is a sum over its sequences, which must not be kept in 16 bits.
        k, v = (
            (t.float() if t.requires_grad and t.itemsize < 4 else t)
            .index_select(0, self.keys)
            .to(dtype)
            for t in (k, v)
        )
        q = q.to(dtype)
        if q.is_cuda and dtype == torch.bfloat16 and depth % 8 == 0 and depth <= 256:
            return _flash()(q, k, v, *self._bounds, scale=scale)
        sizes = (self.new, self.whole, self.whole)
        parts = (
            t.transpose(0, 1)[None].split(own, 2) for t, own in zip((q, k, v), sizes, strict=True)
        )
        outs = [
            scaled_dot_product_attention(
                a, b, c, mask, is_causal=mask is None, scale=scale, enable_gqa=True
            )
            for a, b, c, mask in zip(*parts, self._masks, strict=True)
        ]
        return torch.cat([out.squeeze(0).transpose(0, 1) for out in outs])
