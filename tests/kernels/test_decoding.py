"""The decoding kernels against float64."""

import pytest
import torch
import triton

from rlkern.kernels import attention
from rlkern.kernels.attention import cpu, triton_split
from rlkern.kernels.attention.reference import KeyValues, Rows, Scoring

LAYERS = {
    "plain": {},
    "window and softcap": {"window": 37, "softcap": 2.0},
    "chunk and sinks": {"chunk": 50, "sinks": True},
}
needs_range = pytest.mark.skipif(
    triton.__version__.startswith("3.6") and not torch.cuda.is_available(),
    reason="Triton 3.6's interpreter cannot loop to a run-time bound",
)


def check(attend, dtype, heads, key_heads, depth, positions=(0, 1, 64, 149), sinks=False, **layer):
    """Rows with scattered slots, two of which share a prefix, in a pool that is otherwise NaN."""
    count, width = len(positions), max(positions) + 1
    table = torch.randperm((count + 1) * width).view(-1, width)
    lines, positions = torch.randperm(count + 1)[:count], torch.tensor(positions)
    table[lines[-1], :30] = table[lines[-2], :30]
    cache = KeyValues(*torch.full((2, table.numel(), key_heads, depth), torch.nan, dtype=dtype))
    for line, position in zip(lines, positions, strict=True):
        cache.write(table[line, :position], *torch.randn(2, position, key_heads, depth))
    q = 3 * torch.randn(heads, count, depth).transpose(0, 1)
    k, v = torch.randn(count, 2, key_heads, depth).unbind(1)
    scoring = Scoring(0.2, sinks=4 * torch.randn(heads) if sinks else None, **layer)

    out = attend(q, k, v, cache, Rows(table.int(), lines, positions), scoring)
    assert torch.equal(cache.keys[table[lines, positions]], k.to(dtype))
    assert torch.equal(cache.values[table[lines, positions]], v.to(dtype))
    for row, (line, position) in enumerate(zip(lines, positions.tolist(), strict=True)):
        first = position - position % scoring.chunk if scoring.chunk else 0
        slots = table[line, first : position + 1][-scoring.window :]
        keys, values = (
            pool[slots].double().repeat_interleave(heads // key_heads, 1) for pool in cache
        )
        scores = 0.2 * torch.einsum("hd,thd->ht", q[row].to(dtype).double(), keys)
        if scoring.softcap:
            scores = scoring.softcap * (scores / scoring.softcap).tanh()
        total = scores.exp().sum(1) + (scoring.sinks.double().exp() if sinks else 0)
        exact = torch.einsum("ht,thd->hd", scores.exp() / total[:, None], values)
        tolerance = 1e-5 if dtype == torch.float32 else 2**-7
        assert (out[row] - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(9, 3, 64), (2, 2, 20), (4, 1, 136)])
def test_attention_reads_only_a_rows_own_slots(backend, dtype, sizes):
    if backend == "cpu" and dtype != torch.float32:
        pytest.skip("a CPU samples in float32")
    check(attention.select(backend, torch.empty(0).device, dtype).attend, dtype, *sizes)


@pytest.mark.parametrize("layer", LAYERS)
def test_the_reference_has_windows_softcaps_and_sinks(layer):
    check(attention.reference.attend, torch.float32, 4, 2, 20, **LAYERS[layer])


@pytest.fixture(params=[4, 8, 16])
def lanes(request, monkeypatch):
    if request.param > cpu.extension.lanes:
        pytest.skip("this CPU has no such vectors")
    monkeypatch.setattr(cpu.extension, "lanes", request.param)


@pytest.mark.parametrize("layer", LAYERS)
def test_cpu_attention_has_windows_softcaps_and_sinks(lanes, layer):
    check(cpu.attend, torch.float32, 4, 2, 22, **LAYERS[layer])


@needs_range
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_split_attention_within_one_span(triton_device, dtype, layer):
    check(triton_split.attend, dtype, 6, 2, 20, **LAYERS[layer])


@needs_range
@pytest.mark.parametrize(
    ("positions", "layer"),
    [
        ((0, 511, 512, 513, 1100), {"sinks": True, "softcap": 3.0}),
        ((3, 599, 600, 1500), {"window": 600}),
        ((599, 600, 1150), {"chunk": 600}),
        ((40, 8200), {}),  # the spans grow, since there are at most 16
    ],
)
def test_split_attention_merges_its_spans(triton_device, positions, layer):
    check(triton_split.attend, torch.float32, 2, 1, 16, positions, **layer)


def test_the_cpu_norm(lanes):
    x, weight = 3 * torch.randn(37, 5, 2).permute(2, 1, 0), torch.randn(37)
    exact = torch.rms_norm(x.double(), [37], weight.double(), 0.1)
    torch.testing.assert_close(cpu.rms_norm(x, [37], weight, 0.1), exact.float())
    assert torch.equal(cpu.rms_norm(x, [37]), torch.rms_norm(x, [37]))


@pytest.mark.parametrize("rows", [1, 4, 5, 8, 9, 16, 17, 33, 128, 129])
def test_the_cpu_matmul_of_few_rows(lanes, rows):
    x, weight, bias = torch.randn(1, 37, rows).mT, torch.randn(23, 37), torch.randn(23)
    exact = x.double() @ weight.double().T + bias
    torch.testing.assert_close(cpu.linear(x, weight, bias), exact.float(), rtol=1e-5, atol=1e-5)
