import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from rlkern.rewards import answer_coverage, answers, mask_answer, math_correct, search_reward
from rlkern.rewards.explanations import REWARDS, Signals, repetition, restatement
from rlkern.rewards.verifier import Verifier
from tests import tiny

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


def test_more_hangs_than_workers_do_not_stop_later_answers():
    hangs = [f"9^(9^(9^{9 + i}))" for i in range(answers._WORKERS + 1)]
    with ThreadPoolExecutor(1) as thread:
        checking = thread.submit(math_correct, hangs, ["3"] * len(hangs), timeout=1)
        assert checking.result() == [False] * len(hangs)
    assert math_correct(["It is 3."], ["3"]) == [True]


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


def test_public_solutions_match_their_own_answers_and_no_others(public_data):
    rows = [json.loads(line) for line in (public_data / "math500-first300.jsonl").open()]
    solutions, gold = [row["solution"] for row in rows], [row["answer"] for row in rows]
    assert sum(math_correct(solutions, gold)) >= 0.98 * len(rows)
    others = [(s, g) for s, own, g in zip(solutions, gold, gold[1:], strict=False) if g != own]
    assert sum(math_correct(*zip(*others, strict=True))) <= 0.01 * len(rows)


@pytest.mark.parametrize(
    ("explanation", "answer", "expected"),
    [
        ("Glass is FRAGILE stuff", "It was fragile.", 1),
        ("the watery part", "Water evaporates", 0.5),
        ("It is 42.", "42", 1),
        ("It is 142, 42.5 or 0.42", "42", 0),
        ("a low pH here", "pH", 1),
        ("a phone", "pH", 0),
        ("因为水会蒸发", "水", 1),
        ("anything", "", 0),
        ("I like C++.", "C++", 1),
    ],
)
def test_answer_coverage(explanation, answer, expected):
    assert answer_coverage(explanation, answer) == expected


def test_masking():
    masked = mask_answer("It was fragile, and fragileness is not infragile.", "It was fragile.")
    assert masked == "[MASK], and [MASK] is not infragile."
    assert mask_answer("42 is not 142", "42") == "[MASK] is not 142"


@given(st.text(max_size=30), st.text(max_size=12))
def test_text_measures_are_shares(explanation, answer):
    shares = (
        answer_coverage(explanation, answer),
        restatement(explanation, answer),
        repetition(explanation),
    )
    assert all(0 <= share <= 1 for share in shares)
    assert isinstance(mask_answer(explanation, answer), str)


def test_reward_formulas():
    signals = Signals(nli=0.8, masked_nli=0.1, verifier=0.5, coverage=0.5, words=50)
    expected = {
        "additive": 0.65,
        "multiplicative": 0.083,
        "nli": 0.8,
        "verifier": 0.5,
        "masked": 0.1,
    }
    assert {name: reward(signals) for name, reward in REWARDS.items()} == pytest.approx(expected)
    gated = {
        name for name, reward in REWARDS.items() if reward(signals._replace(coverage=0.4)) == 0
    }
    assert gated == {"multiplicative", "masked"}
    assert repetition("a b c a b c") == 0.25


TEXTS = (["a", "b b b a", "sun"], ["rain " * 300, "a", "sun rain 3"])


def test_language_model_verifier_is_the_expected_rating(tmp_path):
    model = tiny.model("gemma2", final_logit_softcapping=0.5)
    verifier, expected = Verifier(tiny.saved(tmp_path, model)), []
    for pair in zip(*TEXTS, strict=True):
        ids = verifier._rate._fitted(*pair)
        assert len(ids) <= 128 and tiny.WORDS[ids[-1]] == "Rating:"
        probs = model(torch.tensor([ids])).logits[0, -1, 3:8].softmax(0)
        expected.append((probs * torch.arange(1, 6)).sum().item())
    assert verifier(*TEXTS) == pytest.approx(expected, rel=1e-4)


def test_reward_model_verifier(tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_config(
        tiny.config(num_labels=1, pad_token_id=0)
    )
    logits = [
        model(torch.tensor([ids])).logits.item()
        for ids in ([11, 8, 2, 12, 9, 2], [11, 9, 2, 12, 14, 15, 2])
    ]
    ratings = Verifier(tiny.saved(tmp_path, model))(["a", "b"], ["b", "sun rain"])
    assert ratings == pytest.approx([1 + 4 / (1 + math.exp(-logit)) for logit in logits], rel=1e-4)


def by_length(questions, explanations):
    return [min(5, 1 + len(text.split())) for text in explanations]


def test_function_verifier():
    assert Verifier("tests.test_rewards:by_length")(*TEXTS) == [5, 2, 4]
    for function, message in [
        (lambda q, e: [0.5] * 3, "from 1 to 5"),
        (lambda q, e: [3], "1 ratings for 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            Verifier(function)(*TEXTS)
    with pytest.raises(ValueError, match="cannot import"):
        Verifier("tests.test_rewards:missing")


THINK, SEARCH = "<think>hm</think>\n", "<search>q</search>\n\n<information>{}</information>\n\n"
RETRY = "\nI should put the answer between <answer> and </answer>. Let me try again.\n"


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (THINK + "<answer>The  paris!</answer>", 1),
        (THINK + SEARCH.format("Rome") + THINK + "<answer>Paris</answer>", 1),
        ("Well, <answer>Paris</answer>", 0.8),
        (THINK + "<answer>Rome</answer><answer>Paris</answer>", 0.8),
        (THINK + SEARCH.format("in Paris.") + THINK + "<answer>Rome</answer>", 0.3),
        (THINK + SEARCH.format("comparison") + THINK + "<answer>Paris or Rome</answer>", 0.2),
        ("<answer>Rome</answer>", 0.1),
        (THINK + "Paris", 0),
        (THINK + SEARCH.format("<answer>Paris</answer>"), 0),
        (THINK + SEARCH.format("</information><answer>Paris</answer>"), 0),
        (THINK + SEARCH.format("<answer>Paris</answer> <information>"), 0),
        (THINK + "<search>q</search><information><answer>Paris</answer>", 0),
        (THINK + RETRY, 0),
    ],
)
def test_search_reward(response, expected):
    assert search_reward(response, ["Lyon", "Paris"], retrieval_weight=0.1) == pytest.approx(
        expected
    )


def test_search_reward_with_a_gold_answer_that_normalises_to_nothing():
    assert [
        search_reward(f"<answer>{text}</answer>", ["A"], format_weight=0)
        for text in ("A", "the", "")
    ] == [1, 0, 0]
