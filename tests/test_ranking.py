from random import Random
from statistics import fmean

import pytest

from rlkern.cli.score import rank_correlation
from rlkern.recipes.hybrid_dpo.questions import Question
from rlkern.recipes.hybrid_dpo.ranking import Candidate, Group, Ranker
from rlkern.rewards.explanations import Signals
from rlkern.rollout.trajectory import Trajectory


def group(*candidates, domain=""):
    """Each candidate is (text, nli, coverage)."""
    own = [
        Candidate(Trajectory((1,)).wrote((2,), text, "eos"), Signals(nli, 0, 1, coverage, 10))
        for text, nli, coverage in candidates
    ]
    return Group(Question("p", "s", "a", domain, ()), own)


GOOD = group(("mid", 0.5, 1), ("best", 0.9, 1), ("uncovered", 1.0, 0))


def test_best_against_worst_and_the_count_of_each_rule():
    groups = [
        GOOD,
        group(("a", 0.9, 1), ("a ", 0.1, 1), ("", 0, 1)),
        group(("a", 0.9, 0), ("b", 0.1, 0)),
        group(("a", 0.5, 1), ("b", 0.4, 1)),
    ]
    ranking = Ranker("multiplicative", 0.05, balance=False).add(groups)
    assert [(c.trajectory.text, r.trajectory.text) for _, c, r in ranking.pairs] == [
        ("best", "uncovered")
    ]
    assert ranking.describe() == (
        "1 pairs from 4 questions (multiplicative reward); 1 had fewer than two different candidates; "
        "1 had no candidate that covers the answer; 1 had best and worst closer than 0.05 (--min-gap)"
    )


def test_the_automatic_choice():
    other = GOOD._replace(question=Question("p", "s", "a", "law", ()))
    pools = [GOOD] * 150, [GOOD] * 149, [GOOD] * 150 + [other]
    assert [Ranker("auto", 0.05, balance=False).add(pool).reward for pool in pools] == [
        "multiplicative",
        "additive",
        "additive",
    ]


def test_rank_correlation_with_ties():
    assert abs(rank_correlation([1, 2, 2, 30], [1, 3, 2, 4]) - 0.9**0.5) < 1e-6
    assert rank_correlation([1, 1], [1, 2]) is None


def test_rounds_rank_as_the_whole_pool_does():
    ranker = Ranker("auto", 0.05, balance=False)
    assert ranker.add([GOOD] * 100).reward == "additive"
    assert ranker.add([GOOD] * 50) == Ranker("multiplicative", 0.05, balance=False).add(
        [GOOD] * 150
    )


def biased_pool(seed):
    """The reward likes a good explanation most, but also a long one, and one that restates."""
    rng = Random(seed)

    def candidate():
        words, share = rng.randint(5, 45), rng.random() * 0.6
        repeated = round(words * share)
        text = " ".join(["a"] * repeated + [str(rng.random())] * (words - repeated))
        nli = 0.6 * (rng.random() < 0.6) + 0.6 * share
        signals = Signals(nli, 0, words / 150, 1, words)
        return Candidate(Trajectory((1,)).wrote((2,), text, "eos"), signals)

    return [GOOD._replace(candidates=[candidate() for _ in range(3)]) for _ in range(400)]


def mean_lead(ranking, measure):
    return fmean(measure(chosen) - measure(rejected) for _, chosen, rejected in ranking.pairs)


@pytest.mark.parametrize("seed", range(3))
def test_balanced_pairs_favour_neither_length_nor_restating(seed):
    pool = biased_pool(seed)
    plain, balanced = (Ranker("additive", 0.05, balance=on).add(pool) for on in (False, True))

    def restating(candidate):
        return candidate.trajectory.text.split().count("a") / candidate.signals.words

    assert mean_lead(plain, lambda c: c.signals.words) > 5 and mean_lead(plain, restating) > 0.1
    assert mean_lead(balanced, lambda c: c.signals.words) < 2 and mean_lead(balanced, restating) < 0
    assert mean_lead(balanced, lambda c: c.signals.nli) > 0.2
    assert all(row["chosen_reward"] > row["rejected_reward"] - 0.05 for row in balanced.rows())
    in_rounds = Ranker("additive", 0.05, balance=True)
    assert [in_rounds.add(pool[i : i + 7]) for i in range(0, 400, 7)][-1] == balanced


def test_naming_a_short_answer_is_never_priced_out():
    named = group(("a" + " b" * 29, 0.9, 1), (" c" * 30, 0.1, 0))
    ranking = Ranker("additive", 0.05, balance=True).add([named] * 3000)
    assert len(ranking.pairs) == 3000
