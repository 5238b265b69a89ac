"""Packed attention against a dense softmax, and its choice of a kernel on a device."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkern.kernels.packed_attention import Layout, Scoring, blocked, blocks, flash, selection
from rlkern.models.mixers import Attention
from rlkern.models.packing import pack
from tests.oracle import Watch

CPU = torch.device("cpu")


def dense(q, k, v, sinks, layer):
    """One sequence."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * layer.scale
    scores = layer.softcap * torch.tanh(scores / layer.softcap) if layer.softcap else scores
    row, column = torch.arange(len(q))[:, None], torch.arange(len(q))
    seen = (column <= row) & (row - column < (layer.window or len(q)))
    seen &= row // (layer.chunk or len(q)) == column // (layer.chunk or len(q))
    sink = sinks if layer.sinks else torch.full_like(sinks, -torch.inf)
    logits = [scores.where(seen, -torch.inf), sink[:, None, None].expand(-1, len(q), 1)]
    return torch.einsum("hqk,khd->qhd", torch.cat(logits, 2).softmax(2)[..., :-1], v)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12).map(tuple), min_size=1, max_size=4),
    st.sampled_from([{}, {"window": 1}, {"window": 4}, {"chunk": 3}]),
    st.sampled_from([None, 0.7]),
    st.booleans(),
    st.sampled_from([5, 256]),
)  # fmt: skip
def test_outputs_and_gradients_match_each_sequence_alone(
    sequences, reach, softcap, has_sinks, queries
):
    layer = Attention(4, 2, 8, 0.4, softcap=softcap, sinks=has_sinks, **reach)
    packing, paths = pack(sequences, CPU, [0] * len(sequences))
    torch.manual_seed(0)
    shapes = [(len(packing.ids), heads, 8) for heads in (4, 2, 2)] + [(4,)]
    *qkv, sinks = inputs = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_QUERIES", queries)
        blocks._batches.cache_clear()
        out = packing.mixer(layer).attend(*qkv, sinks if has_sinks else None)
        found = out[np.concatenate(paths)]
        expected = torch.cat([dense(*(x[path] for x in qkv), sinks, layer) for path in paths])
        grad = torch.randn_like(expected)
        torch.testing.assert_close(
            *([y, *torch.autograd.grad(y, inputs, grad, materialize_grads=True)] for y in (found, expected))
        )  # fmt: skip


def test_memory_is_linear_in_length():
    def largest(length):
        q, layout = (
            torch.ones(length, 1, 8),
            Layout.of(torch.arange(2 * length), [length], [2 * length]),
        )
        k, sums, kernel = (
            torch.ones(2 * length, 1, 8),
            torch.zeros(2, 2 * length, 1, 8),
            blocked.CpuFlash(),
        )
        with Watch() as watch:
            kernel.backward(
                q,
                q,
                k,
                k,
                *kernel.forward(q, k, k, layout, Scoring(1.0)),
                layout,
                Scoring(1.0),
                sums,
            )
        return max(watch.sizes)

    assert largest(2048) == 4 * largest(512)


def test_short_sequences_share_calls_and_layers_share_masks():
    lengths = [5 + i % 7 for i in range(64)] + [1000]
    layout = Layout.of(torch.arange(sum(lengths)), lengths, lengths)
    q = torch.randn(sum(lengths), 4, 16)
    batches = blocks.batches(layout, 0, q)
    assert [len(batch.mask) for batch in batches] == [64, 1, 1, 1, 1]
    assert len({batch.mask.untyped_storage().data_ptr() for batch in batches}) == 2
    assert blocks.batches(layout, 0, q.clone()) is batches


def test_a_nan_stays_in_its_own_sequence():
    layout, q = Layout.of(torch.arange(12), [5, 3, 4], [5, 3, 4]), torch.randn(12, 2, 8)
    q[:5] = torch.nan
    kernel, sums = blocked.CpuFlash(), torch.zeros(2, *q.shape)
    out, lse = kernel.forward(q, q, q, layout, Scoring(1.0))
    dq = kernel.backward(q, q, q, q, out, lse, layout, Scoring(1.0), sums)
    assert all(result[5:].isfinite().all() for result in (out, dq, *sums))


@pytest.fixture
def choose(monkeypatch):
    """The choice among these kernels, made on the CPU."""

    def chosen(*kernels, window=False):
        monkeypatch.setattr(selection, "candidates", lambda *_: kernels)
        return selection.select.__wrapped__(CPU, torch.bfloat16, (4, 2, 16), window)

    return chosen


def emulate_flash(library, top_left):
    """PyTorch's two GPU operators for a CPU, with the causal mask in either corner."""

    def layout(k, *starts):
        return Layout(torch.arange(len(k)), torch.stack(starts), torch.stack(starts))

    def forward(q, k, v, q_starts, k_starts, most_q, most_k, dropout, causal, debug, **options):
        assert (most_q, most_k) == (q_starts.diff().max(), k_starts.diff().max())
        assert causal and not dropout and options["window_size_right"] == 0
        spans = layout(k, q_starts, k_starts)
        if top_left:
            firsts = [
                torch.arange(key, key + end - start) for (start, end), (key, _) in spans.spans()
            ]
            spans = layout(k, q_starts, q_starts)._replace(keys=torch.cat(firsts))
        scoring = Scoring(options["scale"], options["window_size_left"] + 1)
        return *blocked.Blocked().forward(q, k, v, spans, scoring), *(
            q.new_empty(0) for _ in range(3)
        )

    def backward(grad, q, k, v, out, lse, q_starts, k_starts, *_, **options):
        scoring, sums = (
            Scoring(options["scale"], options["window_size_left"] + 1),
            torch.zeros(2, *k.shape),
        )
        dq = blocked.Blocked().backward(
            grad, q, k, v, out, lse, layout(k, q_starts, k_starts), scoring, sums
        )
        return dq, *(total.to(k.dtype) for total in sums)

    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")


@pytest.mark.parametrize("window", [False, True])
@pytest.mark.parametrize("top_left", [False, True])
def test_a_flash_kernel_with_a_top_left_mask_is_passed_over(choose, top_left, window):
    kernels = flash.TorchFlash(), blocked.CpuFlash()
    with torch.library._scoped_library("aten", "IMPL") as library:
        emulate_flash(library, top_left)
        assert choose(*kernels, window=window) is kernels[top_left]


@pytest.mark.parametrize(
    ("file", "source"),
    [("cute/__init__.py", ""), ("__init__.py", "raise OSError('undefined symbol')")],
    ids=["flash-attn-4", "built for another torch"],
)
def test_a_flash_attn_that_does_not_import_is_passed_over(
    choose, file, source, tmp_path, monkeypatch
):
    (tmp_path / "flash_attn" / file).parent.mkdir(parents=True)
    (tmp_path / "flash_attn" / file).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        monkeypatch.delitem(sys.modules, name)
    first, *_ = selection.candidates(torch.device("cuda"), False)
    try:
        assert (first.name, type(choose(first, blocked.CpuFlash()))) == (
            "flash-attn",
            blocked.CpuFlash,
        )
    finally:
        sys.modules.pop("flash_attn", None)


def test_the_memory_efficient_calls_fit_their_operators():
    q, k = torch.empty(300, 4, 16, device="meta"), torch.empty(350, 2, 16, device="meta")
    layout, kernel = (
        Layout.of(torch.arange(350, device="meta"), [300], [350]),
        blocked.MemoryEfficient(),
    )
    out, lse = kernel.forward(q, k, k, layout, Scoring(1.0))
    dq = kernel.backward(q, q, k, k, out, lse, layout, Scoring(1.0), k.new_zeros(2, *k.shape))
    assert (out.shape, lse.shape, dq.shape) == (q.shape, (4, 300), q.shape)
