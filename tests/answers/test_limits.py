"""Fuzzes the answer checker, and checks the limits that keep its work bounded."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkern.rewards import math_correct
from rlkern.rewards.answers.forms import MAX_NESTING
from rlkern.rewards.answers.pool import POOL
from rlkern.rewards.answers.stated import REACH

PIECES = [
    *"{}()[]$*^_=,.-+/%|! \n01x\\\x00\ud800é٣",
    *(
        r"\boxed{",
        r"\text{",
        r"\frac{",
        r"\sqrt",
        r"\(",
        r"\)",
        r"\[",
        r"\infty",
        r"\begin{pmatrix}",
    ),
    *("**", "####", "answer is ", " or ", "1e999", "Paris"),
]
junk = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
PROSE = "and then we think some more " * 200


@settings(max_examples=100)
@given(junk, junk.filter(lambda gold: gold.rpartition("####")[2].strip()))
def test_no_text_breaks_a_worker_or_shifts_its_replies(completion, gold):
    wrong, _, right = math_correct([completion, completion, "7"], ["987654321", gold, "7.0"])
    assert (wrong, right) == (False, True)


@settings(max_examples=100)
@given(junk.filter(bool), st.sampled_from(["", r"\boxed{", "The answer is ", "It is $"]))
def test_the_parser_gets_a_bounded_text_however_long_the_completion(unit, start):
    sizes = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(POOL, "_ask", lambda question, _: bool(sizes.append(len(question[1]))))
        assert math_correct([start + unit * (100_000 // len(unit))], ["7"]) == [False]
    assert all(size <= 6 * REACH for size in sizes)


@pytest.mark.parametrize(
    ("completion", "correct"),
    [
        (f"{PROSE}so it is 7.", True),
        (f"3 {PROSE} $\\boxed{{7}}$ {PROSE} 4", True),
        (f"3 {PROSE} The answer is 7, {PROSE} 4", True),
        ("\\(" * 100_000 + PROSE + "\\boxed{7}", True),
        (f"\\boxed{{7}} {PROSE} \\boxed{{8}} {PROSE}", False),
        (f"It is 7 {PROSE}", False),
        ("\\boxed{" + "{" * 3 + "7" + "}" * 4, True),
        ("\\boxed{" + "(" * (MAX_NESTING + 1) + "7" + ")" * (MAX_NESTING + 1) + "}", False),
        ("0+" * REACH + "7", False),
    ],
    ids=range(9),
)
def test_where_an_answer_is_looked_for(completion, correct):
    assert math_correct([completion], ["7"], timeout=60) == [correct]


def test_a_cut_never_makes_a_wrong_number_right():
    fills = ["a" * size for size in range(REACH - 8, REACH + 3)]
    cut_at_its_start = [f"It is 3 + 17 {fill}" for fill in fills]
    cut_at_its_end = [f"No answer {fill} 71 {PROSE}" for fill in fills]
    assert not any(math_correct(cut_at_its_start, ["7"] * len(fills)))
    assert not any(math_correct(cut_at_its_start, ["17"] * len(fills)))
    assert not any(math_correct(cut_at_its_end, ["7"] * len(fills)))


def test_an_empty_gold_answer_and_an_endless_timeout_are_refused():
    with pytest.raises(ValueError, match=r"answers\[0\] has nothing after its ####"):
        math_correct(["The answer is"], ["Half is 3.\n#### "])
    with pytest.raises(ValueError, match="timeout must be"):
        math_correct(["1"], ["1"], timeout=1e300)
