from random import Random

from benchmarks import t2t


def test_demonstrations_guess_rightly_and_slip_at_the_stated_rate():
    rng, additions, slips, worked = Random(0), 0, 0, 0
    for problem in t2t.problems("hard", 2000, rng):
        terms = list(map(int, problem["question"].split("+")))
        *steps, answer = t2t.demonstration(problem, rng)["completion"].split(",")
        assert problem["answer"] == sum(terms) % 10
        total, worked = terms[0] if steps else problem["answer"], worked + bool(steps)
        for step, term in zip(steps, terms[1:], strict=False):
            assert step.strip().startswith(f"{total} + {term} = ")
            before, total = total, int(step.split("=")[1])
            additions, slips = additions + 1, slips + (total != (before + term) % 10)
        assert answer.strip() == f"Answer: {total}"
    assert abs(worked / 2000 - 0.3) < 0.04 and abs(slips / additions - 0.15) < 0.03
