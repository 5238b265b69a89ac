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
    {"epsilon": 0.1, "epsilon_high": 0.28, "beta": 0.3},
    {"dual_clip": 1.5, "normalizer": 50},
    {"entropy_coef": 0.2, "beta": 0.1},
    {"beta": 0.3, "use_bias_correction_kl": True},
    {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.05},
    {"importance_sampling_level": "sequence", "beta": 0.2, "use_bias_correction_kl": True},
    {"loss_type": "grpo", "normalizer": 9},
    {"loss_type": "bnpo"},
    {"loss_type": "dr_grpo", "max_length": 12},
    {"loss_type": "cispo"},
    {"loss_type": "cispo", "epsilon_high": 1.2},
    {"loss_type": "sapo"},
    {"loss_type": "sapo", "sapo_temperature_pos": 2.0, "sapo_temperature_neg": 3.0},
]


def off_policy(hidden, weight, targets):
    logprobs = oracle.scores(hidden, weight, targets)[0].detach()
    return {
        name: logprobs + 0.5 * torch.randn_like(logprobs)
        for name in ("old_logprobs", "ref_logprobs")
    }


@pytest.mark.parametrize("options", VARIANTS, ids=str)
@settings(max_examples=4)
@given(
    seed=st.integers(0, 2**31),
    rows=st.sampled_from([6, 100, 2]),
    frozen=st.booleans(),
    per_token=st.booleans(),
)
def test_matches_float64(backend, options, seed, rows, frozen, per_token):
    torch.manual_seed(seed)
    hidden, weight, targets, mask = batch(4, 5)
    exact, count = doubles(hidden, weight), 1 if frozen else 2
    advantages = torch.randn(4, 5) if per_token else torch.randn(4)
    advantages[1] = 0
    tensors = {**off_policy(hidden, weight, targets), "weights": torch.rand(4, 5) * 2}
    head = {"memory_budget": budget(rows, weight), "backend": backend}
    weight.requires_grad_(not frozen)
    ours = rlkern.grpo_loss(hidden, weight, targets, mask, advantages, **tensors, **options, **head)
    logprobs, entropy = oracle.scores(*exact, targets, mask)
    theirs = oracle.grpo(logprobs, entropy, mask, advantages.double(), **tensors, **options)
    assert_near(with_grads(ours.loss, [hidden, weight][:count]), with_grads(theirs, exact[:count]))
    assert_near([ours.logprobs, ours.metrics["entropy"]], [logprobs, entropy[mask].mean()])
    assert not any(tensor.requires_grad for tensor in (ours.logprobs, *ours.metrics.values()))


def test_metrics(backend):
    hidden, weight, targets = torch.zeros(5, 1), torch.zeros(2, 1), torch.zeros(5, dtype=torch.long)
    ratios, advantages = torch.tensor([0.5, 0.5, 2, 2, 2]), torch.tensor([-1.0, 1, 1, 1, -1])
    out = rlkern.grpo_loss(
        hidden,
        weight,
        targets,
        None,
        advantages,
        backend=backend,
        old_logprobs=(0.5 / ratios).log(),
        ref_logprobs=torch.zeros(5),
    )
    assert {name: value.item() for name, value in out.metrics.items()} == pytest.approx(
        {
            "clip_ratio/low_mean": 0.2,
            "clip_ratio/high_mean": 0.4,
            "clip_ratio/region_mean": 0.6,
            "entropy": math.log(2),
            "kl": 1 - math.log(2),
            "num_tokens": 5,
        }
    )
    assert out.loss.item() == pytest.approx((0.8 - 0.5 - 1.2 - 1.2 + 2) / 5, abs=1e-6)


def test_normalizer_spans_micro_batches(backend):
    """One token of loss 4 and three of loss 0 have a mean of 1, not 2."""
    weight, total = torch.randn(5, 3), 0
    for advantages in ([-4.0], [0.0, 0.0, 0.0]):
        inputs = (
            torch.randn(len(advantages), 3),
            weight,
            torch.zeros(len(advantages), dtype=torch.long),
        )
        total += rlkern.grpo_loss(
            *inputs, None, torch.tensor(advantages), normalizer=torch.tensor(4), backend=backend
        ).loss
    assert total.item() == 1


@pytest.mark.parametrize(
    "options", [{}, {"loss_type": "grpo"}, {"loss_type": "dr_grpo", "max_length": 9}], ids=str
)
def test_any_split_gives_the_same_gradients(backend, options):
    hidden, weight, targets, mask = batch()
    advantages, count, grads = torch.randn(4), 4 if options else mask.sum(), []
    for parts in ([slice(4)], [slice(1), slice(1, 4)]):
        pieces = [(hidden[p], weight, targets[p], mask[p], advantages[p]) for p in parts]
        loss = sum(
            rlkern.grpo_loss(*piece, normalizer=count, backend=backend, **options).loss
            for piece in pieces
        )
        grads.append(with_grads(loss, [hidden, weight]))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("rows", [4, 100])
def test_upstream_scalars_and_backward_twice(backend, rows):
    hidden, weight, targets, mask = batch()
    advantages, exact = torch.randn(4), doubles(hidden, weight)
    theirs = oracle.grpo(*oracle.scores(*exact, targets, mask), mask, advantages.double())
    for scale in (0.0, 0.25, 65536.0):
        ours = rlkern.grpo_loss(
            hidden,
            weight,
            targets,
            mask,
            advantages,
            memory_budget=budget(rows, weight),
            backend=backend,
        )
        first = with_grads(ours.loss * scale, [hidden, weight])
        assert_near(with_grads(ours.loss * -3, [hidden, weight]), with_grads(theirs * -3, exact))
        assert_near(first, with_grads(theirs * scale, exact))


@pytest.mark.parametrize("junk", [math.nan, -math.inf])
@pytest.mark.parametrize("options", [VARIANTS[3], VARIANTS[6], VARIANTS[10]], ids=str)
def test_masked_places_do_not_matter(backend, junk, options):
    hidden, weight, targets, mask = batch()
    tensors = {
        **off_policy(hidden, weight, targets),
        "advantages": torch.randn(4, 7),
        "weights": torch.rand(4, 7),
    }
    results = []
    for fill in (0.0, junk):
        holed = {name: tensor.where(mask, fill) for name, tensor in tensors.items()}
        states = hidden.detach().where(mask[..., None], fill).requires_grad_()
        head = {"memory_budget": budget(8, weight), "backend": backend}
        out = rlkern.grpo_loss(states, weight, targets, mask, **holed, **options, **head)
        results.append([*with_grads(out.loss, [states, weight]), *out.metrics.values()])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("options", [*VARIANTS[:4], *VARIANTS[5::4], {"normalizer": 0}], ids=str)
def test_everything_masked(backend, options):
    hidden, weight, targets, mask = batch()
    tensors = off_policy(hidden, weight, targets)
    out = rlkern.grpo_loss(
        hidden, weight, targets, mask & False, torch.ones(4), backend=backend, **tensors, **options
    )
    assert not any(tensor.any() for tensor in with_grads(out.loss, [hidden, weight]))
    assert all(value.isfinite() for value in out.metrics.values())


@pytest.mark.parametrize(
    "options", [{"dual_clip": 3.0}, {"loss_type": "cispo"}, {"loss_type": "sapo"}], ids=str
)
def test_a_ratio_that_overflows_is_clipped(backend, options):
    hidden, weight, targets, mask = batch()
    old, advantages = torch.full((4, 7), -300.0), torch.tensor([1.0, -1, 0, 2])
    out = rlkern.grpo_loss(
        hidden, weight, targets, mask, advantages, old_logprobs=old, backend=backend, **options
    )
    assert all(tensor.isfinite().all() for tensor in with_grads(out.loss, [hidden, weight]))


@pytest.mark.parametrize("options", [{}, {"loss_type": "grpo"}], ids=str)
def test_skipping_zero_advantage_rows_changes_only_their_scores(backend, options):
    hidden, weight, targets, mask = batch()
    inputs = hidden, weight, targets, mask, torch.tensor([1.0, 0, -2, 0])
    options = {**options, **off_policy(hidden, weight, targets), "backend": backend}
    whole, skipping = (
        rlkern.grpo_loss(*inputs, skip_zero_advantage=skip, **options) for skip in (False, True)
    )
    torch.testing.assert_close(
        *(with_grads(out.loss, [hidden, weight]) for out in (whole, skipping))
    )
    torch.testing.assert_close(skipping.logprobs, whole.logprobs * (inputs[4] != 0)[:, None])
    assert skipping.metrics["num_tokens"] == mask[::2].sum()


def test_t2t_grpo_loss(backend):
    hidden, weight, targets, _ = batch()
    mask, exact = torch.arange(7) < torch.tensor([[2], [5], [7], [3]]), doubles(hidden, weight)
    ours = rlkern.t2t_grpo_loss(
        hidden,
        weight,
        targets,
        mask,
        [1, 0, 1, 1],
        [3] * 4,
        max_length=7,
        temperature=0.5,
        backend=backend,
    )
    # The third row reached the budget, so the pass rate is 1/2.
    rewards = torch.tensor([1 - 0.1 * 2 / 7, 0.1 * 5 / 7, 0, 1 - 0.1 * 3 / 7], dtype=torch.float64)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    theirs = oracle.grpo(*oracle.scores(*exact, targets, mask, temperature=0.5), mask, advantages)
    assert_near(with_grads(ours.loss, [hidden, weight]), with_grads(theirs, exact))
    assert_near([ours.metrics["reward"]], [rewards.mean()])


def test_module_holds_settings(backend):
    inputs, ref = (*batch(), torch.randn(4)), -torch.rand(4, 7)
    module = rlkern.GRPOLoss(beta=0.5, temperature=2.0, backend=backend)
    expected = rlkern.grpo_loss(
        *inputs, ref_logprobs=ref, beta=0.5, temperature=2.0, backend=backend
    )
    assert torch.equal(module(*inputs, ref_logprobs=ref).loss, expected.loss)
    assert not module.state_dict()
