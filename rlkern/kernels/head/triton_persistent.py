"""The first run of `triton_matmul`, with one program a multiprocessor that takes many tiles.

A tile's epilogue then overlaps the next one's loads, and its stores go through Hopper's copy
engine, which leaves registers for tiles of 256 columns. Programs never wait for each other.
Partial results are per `SPAN` columns, as the second run in `triton_matmul` writes them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rlkern.kernels.head.contract import Form, Transform
from rlkern.kernels.head.routes import Tile
from rlkern.kernels.head.triton_rows import bits
from rlkern.kernels.triton_launch import interpreted, launch
from rlkern.kernels.triton_math import softcap

SPAN = tl.constexpr(128)


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["targets"])
def persistent_kernel(
    targets: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    shifts: tl.tensor,
    partials: tl.tensor,
    count: tl.tensor,
    vocab: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    WIDTH: tl.constexpr,
    PROGRAMS: tl.constexpr,
    CAPPED: tl.constexpr,
    FORM: tl.constexpr,
    UPCAST: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    PART: tl.constexpr = BN // 4
    down, spans = tl.cdiv(count, BM), tl.cdiv(vocab, SPAN)
    late = tl.program_id(0) - PROGRAMS  # the epilogue's own counter, so that loads can run ahead
    for index in tl.range(tl.program_id(0), down * tl.cdiv(vocab, BN), PROGRAMS, flatten=True):
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(0, WIDTH, BK):
            x, w = hidden.load([index % down * BM, k]), weight.load([index // down * BN, k])
            if UPCAST:
                x, w = x.to(tl.float32), w.to(tl.float32)
            total = tl.dot(x, tl.trans(w), total)
        late += PROGRAMS
        row, column = late % down * BM, late // down * BN
        rows = row + tl.arange(0, BM)
        shift = tl.load(shifts + rows, mask=rows < count, other=0.0)
        target = tl.load(targets + rows, mask=rows < count, other=-1).to(tl.int32)
        end = tl.where(target < 0, 0, vocab)
        left, right = halves(total)
        parts = halves(left) + halves(right)
        for i in tl.static_range(4):
            if i * PART % SPAN.value == 0:
                rest, weighted = tl.zeros((BM,), tl.float32), tl.zeros((BM,), tl.float32)
                top = tl.full((BM,), float("-inf"), tl.float32)
            first, logits, columns = column + i * PART, parts[i], tl.arange(0, PART)
            if bias is not None:
                added = tl.load(bias + first + columns, mask=columns < vocab - first, other=0.0)
                logits += added.to(tl.float32)[None, :]
            if FORM == "logits":
                out.store([row, first], logits.to(tl.float16))
            level, _slope = softcap(logits, inner, CAPPED)
            inside = columns[None, :] < (end - first)[:, None]
            counted = inside & (columns[None, :] != (target - first)[:, None])
            level = tl.where(counted, level, float("-inf"))
            top = tl.maximum(top, tl.max(level, 1))
            exponent = bits(level, shift[:, None], outer)
            e = tl.exp2(exponent)
            rest, weighted = rest + tl.sum(e, 1), weighted + tl.sum(e * exponent, 1)
            if FORM == "factored":
                if CAPPED:
                    e *= tl.maximum(1.0 - level * level, 0.0)
                out.store([row, first], e.to(tl.bfloat16))
            if (i + 1) * PART % SPAN.value == 0:
                at = partials + rows.to(tl.int64) * 3 * spans + first // SPAN
                stored = rows < tl.where(first // SPAN < spans, count, 0)
                tl.store(at, rest, mask=stored)
                tl.store(at + spans, weighted, mask=stored)
                tl.store(at + 2 * spans, top, mask=stored)


def launch_persistent(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    shifts: Tensor,
    partials: Tensor,
    transform: Transform,
    out: Tensor,
    form: Form,
    tile: Tile,
) -> None:
    programs = 2  # in the interpreter
    if hidden.is_cuda:
        programs = torch.cuda.get_device_properties(hidden.device).multi_processor_count
    launch(
        persistent_kernel,
        programs,
        targets,
        TensorDescriptor.from_tensor(hidden, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(weight, [tile.columns, tile.depth]),
        TensorDescriptor.from_tensor(out, [tile.rows, tile.columns // 4]),
        *(bias, shifts, partials, len(hidden), len(weight), *transform),
        WIDTH=hidden.shape[1],
        PROGRAMS=programs,
        CAPPED=bool(transform.inner),
        FORM=form,
        UPCAST=interpreted(),
        BM=tile.rows,
        BN=tile.columns,
        BK=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
