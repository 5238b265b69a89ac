"""Time, peak memory and error of the head beside its peers, under pytest-benchmark."""

from functools import lru_cache

import pytest
import torch

from rlkern.cli.bench.cases import LOSSES, Case, Data
from rlkern.cli.bench.measure import peak_bytes, synchronized
from rlkern.cli.bench.providers import PROVIDERS, UnsupportedError

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
# Without bf16 instructions a CPU takes minutes over the peers' bf16 matmuls, hence few tokens.
SHAPES = (
    [(8192, 4096, 151936, "bfloat16")]
    if GPU
    else [
        (2048, 576, 49152, "float32"),
        (64, 576, 49152, "bfloat16"),
    ]
)
CASES = [
    Case(tokens, hidden, vocab, loss, dtype, frozen=frozen)
    for tokens, hidden, vocab, dtype in SHAPES
    for loss, frozen in (("grpo", True), *((loss, False) for loss in LOSSES))
]


@lru_cache(maxsize=1)
def inputs(case):
    data = Data(case, DEVICE)
    return data, data.exact()[1]


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_head(benchmark, record_property, case, provider):
    data, exact = inputs(case)
    try:
        step = PROVIDERS[provider](data)
    except (ImportError, UnsupportedError) as error:
        pytest.skip(str(error))
    grad = step().hidden_grad
    if grad is not None:  # every provider must compute the same thing
        benchmark.extra_info["grad_error"] = error = (
            (grad[0] - exact).norm() / exact.norm()
        ).item()
        assert error < 0.1
    benchmark.extra_info["peak_bytes"] = peak = peak_bytes(step, DEVICE)
    record_property("peak_bytes", peak)
    benchmark.group, benchmark.name = str(case), provider
    benchmark.pedantic(synchronized, (step, DEVICE), rounds=10 if GPU else 3)
