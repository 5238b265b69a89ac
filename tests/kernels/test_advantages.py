import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlkern

SCALES = st.sampled_from(["group", "batch", "none"])


def plain_advantages(rewards, ids, scale):
    result = []
    for reward, group_id in zip(rewards, ids, strict=True):
        group = [r for r, i in zip(rewards, ids, strict=True) if i == group_id]
        spread = group if scale == "group" else rewards
        std = statistics.stdev(spread) if len(spread) > 1 else 0
        result.append((reward - statistics.mean(group)) / (1 if scale == "none" else std + 1e-4))
    return result


@settings(max_examples=15)
@given(
    rows=st.lists(st.tuples(st.integers(-40, 40), st.sampled_from([-7, 0, 3, 2**40])), max_size=12),
    scale=SCALES,
)
def test_group_advantages(backend, rows, scale):
    rewards, ids = [reward / 8 for reward, _ in rows], [i for _, i in rows]
    ours = rlkern.group_advantages(
        torch.tensor(rewards), torch.tensor(ids, dtype=torch.long), scale=scale, backend=backend
    )
    assert ours.tolist() == pytest.approx(plain_advantages(rewards, ids, scale), rel=1e-4, abs=1e-6)


@settings(max_examples=15)
@given(
    rows=st.lists(
        st.tuples(st.booleans(), st.integers(0, 12), st.sampled_from("ab"), st.booleans()),
        min_size=1,
        max_size=10,
    ),
    explicit=st.booleans(),
    scale=SCALES,
)
def test_t2t_advantages(backend, rows, explicit, scale):
    correct, lengths, ids, finished = map(list, zip(*rows, strict=True))
    finished = finished if explicit else [length < 10 for length in lengths]
    right, rewards = [c and f for c, f in zip(correct, finished, strict=True)], []
    for i, length in enumerate(lengths):
        rate = statistics.mean(
            r for r, group_id in zip(right, ids, strict=True) if group_id == ids[i]
        )
        s = min(1, max(0, (length - 2) / 8))
        rewards.append(1 - 0.3 * s * rate if right[i] else 0.3 * s * (1 - rate) * finished[i])
    ours = rlkern.t2t_advantages(
        torch.tensor(correct),
        lengths,
        ids,
        max_length=10,
        min_length=2,
        alpha=0.3,
        finished=finished if explicit else None,
        scale=scale,
        backend=backend,
    )
    assert ours.rewards.tolist() == pytest.approx(rewards, abs=1e-6)
    assert ours.advantages.tolist() == pytest.approx(
        plain_advantages(rewards, ids, scale), rel=1e-4, abs=1e-5
    )


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize(
    ("rewards", "ids"), [([0.7] * 7, [0] * 7), ([3.0], [5]), ([1, 0, 1, 0], list("abab"))]
)
def test_degenerate_groups_give_exactly_zero(backend, rewards, ids, scale):
    assert not rlkern.group_advantages(
        torch.tensor(rewards), ids, scale=scale, backend=backend
    ).any()


def test_equal_rollouts_give_exactly_zero(backend):
    out = rlkern.t2t_advantages(torch.ones(7), [13] * 7, [0] * 7, max_length=48, backend=backend)
    assert not out.advantages.any()


def test_an_all_wrong_group_is_not_pushed_into_the_budget(backend):
    out = rlkern.t2t_advantages(
        torch.zeros(3), [10, 30, 48], [0] * 3, max_length=48, backend=backend
    )
    assert out.advantages.argsort().tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("ablation", "expected"),
    [
        (None, [0.975, 0.03, 0.12, 0]),
        ("no-thinning", [1, 0.03, 0.12, 0]),
        ("no-thickening", [0.975, 0, 0, 0]),
        ("no-pass-rate", [0.9, 0.04, 0.16, 0]),
    ],
)
def test_t2t_ablations(backend, ablation, expected):
    correct, lengths = torch.tensor([1, 0, 0, 1]), torch.tensor([5, 2, 8, 10])  # the last is cut
    shaped = rlkern.t2t_advantages(
        correct, lengths, [0] * 4, max_length=10, ablation=ablation, backend=backend
    )
    assert shaped.rewards.tolist() == pytest.approx(expected)
    assert shaped.advantages.tolist() == pytest.approx(
        plain_advantages(expected, [0] * 4, "group"), abs=1e-5
    )
