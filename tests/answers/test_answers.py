import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlkern.integrations.trl_rewards import math_reward
from rlkern.integrations.verl import compute_score
from rlkern.rewards import gold_problems, math_correct, math_verdicts
from rlkern.rewards.answers import pool
from rlkern.rewards.answers.stated import stated_gold


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


RIGHT = [
    ("**42**", "42"),
    (r"\text{42}", "42"),
    (r"The answer is \text{42}.", "42"),
    ("The answer is **42**.", 42),
    ("0.5", "1/2"),
    ("It is 0.5 of the cake.", r"\frac{1}{2}"),
    ("She has 3 + 4 = 7 apples.", "7"),
    ("It costs $1,200.", "Half is 600.\n#### 1,200"),
    ("So 1200", "#### 1,200"),
    ("3 apples and 4 more.\n#### 7", "7"),
    ("2^-98", "2^{-98}"),
    ("0.00001", 1e-5),
    ("18.0", "18"),
    (r"So $\boxed{\frac{\sqrt2}{2}}$, after 3 steps.", r"\frac{1}{\sqrt{2}}"),
    (r"\boxed{x = 5}", r"Thus $\boxed{5}$."),
    (r"\boxed{(x+1)^2}", "x^2+2x+1"),
    ("The answer is Paris.", "Paris"),
    (r"It is \boxed{\text{Paris}}", "paris"),
    ("A", "A"),
]
WRONG = [
    ("2^-99", "2^-98"),
    (r"\boxed{2^{-99}}", "2^{-98}"),
    (r"\boxed{2^{-999}}", "2^{-998}"),
    ("0.0000001", "0.0000002"),
    ("", "42"),
    ("  ", "0"),
    (r"\boxed{}", "0"),
    ("Paris or Rome", "Paris"),
    ("Rome or Paris", "Paris"),
    (r"\boxed{Pairs}", "Paris"),
    ("The answer is 3 or 4.", "3"),
    ("It is 3 or 4", "4"),
    (r"\boxed{3} or \boxed{4}", "4"),
    ("the", "A"),
    (r"\sqrt{2}", "2"),
    ("142", "42"),
    ("-42", "42"),
    ("1000001", "1000000"),
    ("I had 7, and now I have 9.", "7"),
    ('len("abc")', "3"),
    (r'\boxed{len("abc")}', "3"),
]


def test_right_and_wrong_answers_from_a_worker_thread():
    with ThreadPoolExecutor(1) as thread:
        verdicts = thread.submit(math_correct, *zip(*RIGHT, *WRONG, strict=True)).result()
    assert [case for case, verdict in zip(RIGHT + WRONG, verdicts, strict=True) if verdict] == RIGHT


def test_text_is_never_run(tmp_path):
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    forms = [
        "{}",
        r"\boxed{{{}}}",
        r"\boxed{{\text{{{}}}}}",
        r"$\{{ \text{{{}}}, 1 \}}$",
        r"$1 < \text{{{}}} < 2$",
    ]
    assert not any(math_correct([form.format(code) for form in forms], ["3"] * len(forms)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("*.jsonl")), ids=lambda p: p.stem
)
def test_model_labelled_cases(path):
    cases = rows(path)
    verdicts = math_verdicts([c["completion"] for c in cases], [c["gold"] for c in cases])
    assert [
        c for c, verdict in zip(cases, verdicts, strict=True) if verdict is not c["expected"]
    ] == []


@given(
    st.integers(-(10**9), 10**9),
    st.integers(-(10**9), 10**9),
    st.sampled_from(["{}", "{:,}", "${}$", "{}.0", "{} cm", "x = {}", "**{}**", "{}e0"]),
    st.sampled_from(["{}", "So it is {}.", "Answer: {}", r"\boxed{{{}}}", "<answer>{}</answer>"]),
)
def test_only_the_number_after_the_thinking_counts(stated, other, notation, frame):
    completion = rf"\boxed{{{other}}}</think>" + frame.format(notation.format(stated))
    golds = [stated, other, stated + 1, -stated]
    assert math_verdicts([completion] * 4, golds) == [gold == stated for gold in golds]


def test_plain_numbers_and_equal_texts_need_no_worker(monkeypatch):
    monkeypatch.setattr(pool.POOL, "_ask", None)
    completions = ["It is 1,200.", r"\boxed{\dfrac{1}{2}}", r"\boxed{2 \sqrt{x}}", "3 + 4 = 8"]
    assert math_correct(completions, [1200, 0.5, r"2\sqrt{x}", 7]) == [True, True, True, False]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (["$1$"], "1", "2"),
        (np.array(["1/2", "half"]), r"\text{half}", "2"),
        (np.int64(3), "3", "2"),
        ('["\\\\frac{1}{2}", "0.50"]', "1/2", "2"),
        ("['7']", "7", "2"),
        ("[7]", "7", "2"),
        ("[1, 2]", r"1 \le x \le 2", "2"),
        ("(B) (1, 2)", "B", "A"),
        ("(B) -3", "-3", "(A) -3"),
        ("(D) Either (A) or (B)", "(D)", "(A) or (D)"),
        ("(A) It was fragile.", r"\text{It was fragile}", "(A) B"),
        ("(C) " + "The answer is long. " * 20, "C", "long"),
        (["$69$,$84$"], "84, 69", "84"),
    ],
)
def test_stored_golds_serve_every_door(gold, right, wrong):
    completions = [rf"\boxed{{{answer}}}" for answer in (right, wrong)]
    assert math_correct(completions, [gold] * 2) == [True, False]
    assert math_reward(completions, final_answer=[gold] * 2, solution=["Add."] * 2) == [1, 0]
    assert [compute_score("", completion, gold) for completion in completions] == [1, 0]


@pytest.mark.parametrize(
    ("gold", "reason"),
    [
        (" ", "is empty"),
        ([], "empty list"),
        ("[]", "empty list"),
        (["1", ""], "is empty"),
        (None, "must be a number"),
        (float("nan"), "must be a number"),
        ("Half is 3.\n#### ", "nothing after its ####"),
        (r"\frac{1}{2", "own boxed form"),
        (r"So it is \boxed{}", "own boxed form"),
        ("$ $", "own boxed form"),
        ("We add them all up and find that she has seven. " * 4, "long text"),
    ],
)
def test_unusable_golds_are_named(gold, reason):
    good, problem = gold_problems(["x^2", gold])
    assert good is None and reason in problem


def test_an_unusable_gold_is_no_silent_wrong(caplog):
    assert math_reward(["1", "1"], answer=[r"\frac{1}{2", "1"]) == [None, 1]
    assert "1 of 2 answers could not be checked (answers[0] does not match" in caplog.text


def test_an_endless_check_is_counted_and_does_not_stop_later_answers(caplog):
    with ThreadPoolExecutor(1) as thread:
        checking = thread.submit(math_verdicts, ["9^(9^(9^9))", "3"], ["3", "3"], timeout=0.5)
        assert checking.result() == [None, True]
    assert "1 of 2 answers could not be checked" in caplog.text
    assert math_correct([r"\sqrt{9}"], ["3"]) == [True]


@pytest.mark.parametrize("accident", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stalled_worker_is_replaced(accident, monkeypatch, caplog):
    ask, accidents = pool._Worker.ask, [accident]

    def unlucky(worker, *arguments):
        if accidents:
            worker.process.send_signal(accidents.pop())
        return ask(worker, *arguments)

    monkeypatch.setattr(pool._Worker, "ask", unlucky)
    assert math_verdicts([r"\frac{6}{2} + 1"], ["4"], timeout=2) == [True]
    assert not accidents and not caplog.text


@pytest.mark.parametrize(
    ("completions", "gold", "message"),
    [
        (["1"], [], "1 completions but 0"),
        ("1", "1", "lists"),
        ([None], ["1"], r"completions\[0\]"),
        (["1"], [" "], r"answers\[0\]"),
        (["1" * 1_000_001], ["1"], "over"),
    ],
)
def test_bad_arguments(completions, gold, message):
    with pytest.raises((TypeError, ValueError), match=message):
        math_correct(completions, gold)


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("math500-first300", "answer"),
        ("minerva", "solution"),
        ("olympiadbench", "final_answer"),
        ("gsm8k-test", "answer"),
        ("gsm8k-train", "answer"),
    ],
)
def test_every_public_gold_is_accepted_in_a_box_and_in_tags(public_data, name, column):
    golds = [row[column] for row in rows(public_data / f"{name}.jsonl")]
    answers = [stated_gold(gold[0] if isinstance(gold, list) else gold) for gold in golds]
    assert not any(gold_problems(golds))
    for frame in (r"So \boxed{{{}}}.", "<think>Maybe 50</think><answer>{}</answer>"):
        assert all(math_correct(list(map(frame.format, answers)), golds))


def test_public_solutions_match_their_answers_and_no_others(public_data):
    problems = rows(public_data / "math500-first300.jsonl")
    solutions, golds = ([row[name] for row in problems] for name in ("solution", "answer"))
    assert all(math_correct(solutions, golds))
    verdicts = math_correct(solutions[:-1], golds[1:])
    accepted = {(golds[i], golds[i + 1]) for i, verdict in enumerate(verdicts) if verdict}
    assert {(a, b) for a, b in accepted if a != b} == {("5", "x=5")}
