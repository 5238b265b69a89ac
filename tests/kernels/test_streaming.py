"""The streaming form of the row kernel in `token_logprobs`, and the trial that admits it."""

import math

import pytest
import torch

import rlkern
from rlkern.kernels import resolve_device, trials
from rlkern.kernels.head import streaming, triton_rows
from tests import oracle
from tests.kernels import test_logprobs as shared
from tests.oracle import assert_near, doubles, with_grads


@pytest.fixture
def streamed(monkeypatch, triton_device):
    monkeypatch.setattr(streaming, "chosen", lambda *_: True)


def test_it_passes_the_tests_of_the_other_kernels(streamed):
    shared.test_entropy_of_a_confident_row_with_an_unlikely_target("auto")
    shared.test_minus_infinity_logits("auto")
    for bad in (math.nan, math.inf):
        shared.test_a_broken_logit_shows_in_its_own_row_only("auto", bad)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        shared.test_token_logprobs_match_float64("auto", dtype, 5)


@pytest.mark.parametrize("vocab", [1, 4089, 4096, 16387])
def test_rows_of_every_alignment_match_float64(streamed, vocab):
    padded = torch.full((9, vocab | 1), math.nan)
    logits = padded[:, :vocab].normal_(0, 8).requires_grad_()
    targets = torch.tensor([0, 4094, 4094, 4095, 4096, 9000, 16386, 16386, 7]).clamp(max=vocab - 1)
    (exact,), upstream = doubles(logits), torch.randn(2, 9)
    ours = torch.stack(rlkern.token_logprobs(logits, targets, entropy=True))
    theirs = torch.stack(oracle.logit_scores(exact, targets))
    assert_near(with_grads(ours, logits, upstream), with_grads(theirs, exact, upstream.double()))


def test_a_confident_token_keeps_its_precision(streamed):
    found = rlkern.token_logprobs(torch.tensor([[0.0, 40.0, 0.0]]), torch.tensor([1])).logprobs
    assert found.item() == pytest.approx(-2 * math.exp(-40), rel=1e-5, abs=0)


def test_targets_may_change_before_backward():
    logits, targets = torch.zeros(1, 2, requires_grad=True), torch.tensor([1])
    found = rlkern.token_logprobs(logits, targets).logprobs
    targets.zero_()
    assert torch.autograd.grad(found, logits)[0].tolist() == [[-0.5, 0.5]]


def test_only_a_kernel_that_has_passed_its_trial_is_chosen(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("RLKERN_TUNE", "1")
    device, card, score = resolve_device(), torch.device("cuda"), triton_rows.score
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    monkeypatch.setattr(trials, "in_child", lambda trial, _, *args, seconds: trial(device, *args))
    monkeypatch.setattr("triton.testing.do_bench", lambda call, **_: 1 + (call.func is not score))

    def chosen(vocab):
        return streaming.chosen.__wrapped__(card, torch.bfloat16, vocab)

    assert not chosen(131)
    assert trials.verdict(streaming.objection, card, "bfloat16", 131) is None
    assert chosen(131)
    monkeypatch.setattr(triton_rows, "score", lambda logits, *rest: score(logits[:, :-1], *rest))
    assert "wrong" in trials.verdict(streaming.objection, card, "bfloat16", 132)
    assert not chosen(132)
    monkeypatch.setenv("RLKERN_TUNE", "0")
    assert not chosen(131)


def test_a_kernel_that_varies_is_refused():
    assert "vary" in trials.no_gain(torch.device("cpu"), lambda: torch.rand(3), pytest.fail)
