"""The decoding kernels against float64."""

import pytest
import torch

from rlkern.kernels import attention
from rlkern.kernels.attention.reference import KeyValues, Rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("heads", "key_heads", "depth"), [(9, 3, 64), (2, 2, 20), (4, 1, 136)])
def test_attention_reads_only_a_rows_own_slots(backend, dtype, heads, key_heads, depth):
    if backend == "cpu" and dtype != torch.float32:
        pytest.skip("a CPU samples in float32")
    positions, lines = torch.tensor([0, 1, 64, 149]), torch.tensor([3, 0, 4, 1])
    table = torch.randperm(750).view(5, 150)
    table[4, :30] = table[1, :30]
    rows = Rows(table.int(), lines, positions, table[lines, positions])
    cache = KeyValues(*torch.full((2, 750, key_heads, depth), torch.nan, dtype=dtype))
    for line, position in zip(lines, positions, strict=True):
        cache.write(table[line, :position], *torch.randn(2, position, key_heads, depth))
    q, (k, v) = 3 * torch.randn(4, heads, depth), torch.randn(2, 4, key_heads, depth)

    out = attention.select(backend, q.device, dtype).attend(q, k, v, cache, rows, 0.2)
    assert torch.equal(cache.keys[rows.slots], k.to(dtype))
    assert torch.equal(cache.values[rows.slots], v.to(dtype))
    for row, (line, position) in enumerate(zip(lines, positions, strict=True)):
        slots = table[line, : position + 1]
        keys, values = (
            pool[slots].double().repeat_interleave(heads // key_heads, 1) for pool in cache
        )
        weights = (0.2 * torch.einsum("hd,thd->ht", q[row].to(dtype).double(), keys)).softmax(1)
        exact = torch.einsum("ht,thd->hd", weights, values)
        assert (out[row] - exact).norm() <= (
            1e-5 if dtype == torch.float32 else 2**-7
        ) * exact.norm()


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("rows", [1, 4, 5, 8, 9, 16, 17, 33, 128, 129])
def test_the_cpu_product_of_few_rows(monkeypatch, lanes, rows):
    decoding = attention.select("cpu", torch.device("cpu"), torch.float32)
    if lanes > decoding.module.lanes:
        pytest.skip("this CPU has no such vectors")
    monkeypatch.setattr(decoding.module, "lanes", lanes)
    x, weight, bias = torch.randn(1, 37, rows).mT, torch.randn(23, 37), torch.randn(23)
    exact = x.double() @ weight.double().T + bias
    torch.testing.assert_close(
        decoding.linear(x, weight, bias), exact.float(), rtol=1e-5, atol=1e-5
    )
