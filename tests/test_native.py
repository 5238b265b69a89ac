"""The C++ row kernels at every vector width that this CPU has."""

import pytest
import torch

import rlkern
from rlkern import _cpu
from rlkern.kernels.head import select_rows
from rlkern.kernels.head.contract import Transform
from tests import oracle
from tests.oracle import assert_near, batch, doubles, with_grads


@pytest.fixture(params=[lanes for lanes in (4, 8, 16) if lanes <= _cpu.lanes], autouse=True)
def lanes(request, monkeypatch):
    monkeypatch.setattr(_cpu, "lanes", request.param)


@pytest.mark.parametrize("vocab", [3, 64, 65, 5000])
@pytest.mark.parametrize("head", [{}, {"softcap": 4.0}, {"temperature": 0.02}], ids=str)
@pytest.mark.parametrize("entropy", [False, True])
def test_matches_float64(vocab, head, entropy):
    hidden, weight, targets, mask = batch(vocab=vocab)
    exact = doubles(hidden, weight)
    ours = rlkern.linear_logprobs(
        hidden, weight, targets, mask=mask, entropy=entropy, backend="cpu", **head
    )
    theirs = oracle.scores(*exact, targets, mask, **head)
    assert_near(
        *(
            with_grads(sum(out[: 1 + entropy]).sum(), leaves)
            for out, leaves in ((ours, [hidden, weight]), (theirs, exact))
        )
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_values_are_read_and_rounded_as_torch_does(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    logits, targets = (
        torch.stack([torch.zeros_like(values), values], 1),
        torch.zeros(2**16, dtype=torch.long),
    )
    upstream = torch.randn(2**16) * 2.0 ** torch.randint(-30, 20, (2**16,))
    results = []
    for given in (logits.requires_grad_(), logits.detach().float().requires_grad_()):
        logprobs, grad = with_grads(
            rlkern.token_logprobs(given, targets, backend="cpu").logprobs, given, upstream
        )
        results.append([logprobs, grad.to(dtype)])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_offsets_past_two_to_the_31():
    """Only the scored row's pages are ever touched."""
    logits, targets = torch.empty(14200, 151936, dtype=torch.bfloat16), torch.full((14200,), -100)
    logits[-1], targets[-1] = torch.randn(151936), 7
    whole, alone = (
        rlkern.token_logprobs(logits[rows], targets[rows], backend="cpu")
        for rows in (slice(None), [-1])
    )
    assert whole.logprobs[-1] == alone.logprobs[0] < 0


def test_addresses_are_checked():
    rows = select_rows("cpu", torch.device("cpu"), torch.float32)
    with pytest.raises(ValueError, match=r"dense torch\.int64 tensor"):
        rows.score(
            torch.zeros(3, 5), torch.zeros(3, dtype=torch.int32), torch.zeros(3), Transform(0, 1)
        )
