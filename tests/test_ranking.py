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
    ranking = Ranker("multiplicative", 0.05).add(groups)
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
    assert [Ranker("auto", 0.05).add(pool).reward for pool in pools] == [
        "multiplicative",
        "additive",
        "additive",
    ]


def test_rank_correlation_with_ties():
    assert abs(rank_correlation([1, 2, 2, 30], [1, 3, 2, 4]) - 0.9**0.5) < 1e-6
    assert rank_correlation([1, 1], [1, 2]) is None


def test_rounds_rank_as_the_whole_pool_does():
    ranker = Ranker("auto", 0.05)
    assert ranker.add([GOOD] * 100).reward == "additive"
    assert ranker.add([GOOD] * 50) == Ranker("multiplicative", 0.05).add([GOOD] * 150)
