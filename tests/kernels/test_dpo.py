import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlkern
from tests import oracle
from tests.oracle import assert_near, batch, budget, doubles, with_grads

VARIANTS = [
    {},
    {"length_normalize": True, "beta": 2.0},
    {"length_penalty": 0.3, "normalizer": 7},
    {"ld_alpha": 0.25},
    {"ld_alpha": 0.0, "length_normalize": True, "length_penalty": -0.1, "sft_weight": 0.5},
    {"label_smoothing": 0.2},
    {"loss_type": "robust", "label_smoothing": 0.2},
    {"loss_type": "hinge", "beta": 0.5},
    {"loss_type": "ipo", "length_normalize": True},
    {"loss_type": "apo_zero"},
    {"loss_type": "apo_down", "sft_weight": 1.0},
]


@pytest.mark.parametrize("options", VARIANTS, ids=str)
@settings(max_examples=4)
@given(
    seed=st.integers(0, 2**31),
    rows=st.sampled_from([10, 100, 3]),
    frozen=st.booleans(),
    summed=st.booleans(),
)
def test_matches_float64(backend, options, seed, rows, frozen, summed):
    torch.manual_seed(seed)
    hidden, weight, targets, mask = batch(6, 5)
    exact, count = doubles(hidden, weight), 1 if frozen else 2
    logprobs = oracle.scores(*exact, targets, mask)[0]
    ref = (logprobs.detach().float() + torch.randn(6, 5)) * mask
    ref = ref.sum(1) if summed and "ld_alpha" not in options else ref
    tensors = {"weights": torch.tensor([0.5, 0.0, 2.0])}
    if options.get("loss_type") != "apo_zero":
        tensors["margins"] = torch.rand(3)
    head = {"memory_budget": budget(rows, weight), "backend": backend}
    weight.requires_grad_(not frozen)
    ours = rlkern.dpo_loss(hidden, weight, targets, mask, ref, **tensors, **options, **head)
    theirs = oracle.dpo(logprobs, mask, ref, **tensors, **options)
    assert_near(with_grads(ours.loss, [hidden, weight][:count]), with_grads(theirs, exact[:count]))
    assert_near([ours.logprobs], [logprobs])


def test_length_shaping_across_blocks_of_a_long_row(backend):
    hidden, weight, targets, _ = batch(2, 1100, 4, 5)
    mask = torch.rand(2, 1100) < torch.tensor([[0.03], [0.015]])
    ref, exact = -torch.rand(2, 1100), doubles(hidden, weight)
    ours = rlkern.dpo_loss(hidden, weight, targets, mask, ref, ld_alpha=0.3, backend=backend)
    theirs = oracle.dpo(oracle.scores(*exact, targets, mask)[0], mask, ref, ld_alpha=0.3)
    assert_near(with_grads(ours.loss, [hidden, weight]), with_grads(theirs, exact))


def test_metrics_and_module(backend):
    hidden, weight, targets = (
        torch.zeros(4, 1, 1),
        torch.zeros(2, 1),
        torch.zeros(4, 1, dtype=torch.long),
    )
    ref = math.log(0.5) - torch.tensor([3.0, 0.0, 1.0, 1.0])
    out = rlkern.DPOLoss(beta=0.5, backend=backend)(hidden, weight, targets, None, ref)
    expected = {"chosen": 0.75, "rejected": 0.5, "margins": 0.25, "accuracies": 0.5}
    assert {name: out.metrics[f"rewards/{name}"].item() for name in expected} == pytest.approx(
        expected
    )
    assert out.loss.item() == pytest.approx(
        (math.log1p(math.exp(-1)) + math.log1p(math.exp(0.5))) / 2
    )


@pytest.mark.parametrize("summed", [False, True])
def test_masked_places_and_empty_pairs_do_not_matter(backend, summed):
    hidden, weight, targets, mask = batch()
    mask[1] = mask[3] = False
    ref = (-torch.rand(4, 7)).where(mask, math.nan)
    ref = ref.nansum(1).where(mask.any(1), -math.inf) if summed else ref
    holed, options = (
        hidden.where(mask[..., None], math.nan),
        {"sft_weight": 1.0, "backend": backend},
    )
    whole = rlkern.dpo_loss(holed, weight, targets, mask, ref, normalizer=1, **options)
    alone = rlkern.dpo_loss(hidden[::2], weight, targets[::2], mask[::2], ref[::2], **options)
    torch.testing.assert_close(
        *([*with_grads(o.loss, [hidden, weight]), o.metrics] for o in (whole, alone))
    )


def test_everything_masked(backend):
    hidden, weight, targets, mask = batch()
    out = rlkern.dpo_loss(hidden, weight, targets, mask & False, -torch.rand(4), backend=backend)
    assert not any(tensor.any() for tensor in with_grads(out.loss, [hidden, weight]))
    assert all(value.isfinite() for value in out.metrics.values())
