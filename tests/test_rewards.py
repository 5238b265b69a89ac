import math

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from rlkern.rewards import answer_coverage, mask_answer, search_reward
from rlkern.rewards.explanations import REWARDS, Signals, repetition, restatement
from rlkern.rewards.verifier import Verifier
from tests import tiny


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
        ids = verifier._rater._rate._fitted(*pair)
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
        (lambda q, e: [3], "1 numbers for 3"),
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
