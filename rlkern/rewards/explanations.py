"""Hybrid-DPO's rewards for an explanation of a known answer."""

import re
from collections.abc import Callable
from typing import NamedTuple

COVERAGE_GATE = 0.5
MASK = "[MASK]"
# These scripts put no spaces between words, so a word can start or end next to any of them.
_SPACED = r"[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]"


def _key_terms(answer: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\w{4,}", answer.lower())))


def _whole(answer: str) -> str:
    """Matches the answer, but not inside a longer word or number: 42 is not in 142 or 42.5."""
    text = answer.strip().rstrip(".") or answer.strip()
    before = rf"(?<!{_SPACED})" if re.match(_SPACED, text[0]) else ""
    after = rf"(?!{_SPACED})" if re.match(_SPACED, text[-1]) else ""
    before += r"(?<!\d[.,])" if text[0].isdigit() else ""
    after += r"(?![.,]\d)" if text[-1].isdigit() else ""
    return before + r"\s+".join(map(re.escape, text.split())) + after


def answer_coverage(explanation: str, answer: str) -> float:
    """The share of the answer's key terms (runs of 4+ word characters) in the explanation.

    An answer with no key term, such as "42" or "pH", is matched whole.
    """
    if terms := _key_terms(answer):
        text = explanation.lower()
        return sum(term in text for term in terms) / len(terms)
    return float(bool(answer.strip() and re.search(_whole(answer), explanation, re.IGNORECASE)))


def mask_answer(explanation: str, answer: str) -> str:
    """Replaces the answer, and each word that starts with one of its key terms, by [MASK]."""
    if not answer.strip():
        return explanation
    words = [rf"(?<!{_SPACED}){re.escape(term)}{_SPACED}*" for term in _key_terms(answer)]
    return re.sub("|".join([_whole(answer), *words]), MASK, explanation, flags=re.IGNORECASE)


def repetition(text: str) -> float:
    """The share of word trigrams that have come before."""
    words = re.findall(r"\w+", text.lower())
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def restatement(explanation: str, answer: str) -> float:
    """The share of the explanation's words that are the answer's own."""
    words, answer_words = (
        re.findall(r"\w+", explanation.lower()),
        set(re.findall(r"\w+", answer.lower())),
    )
    return sum(word in answer_words for word in words) / len(words) if words else 0.0


class Signals(NamedTuple):
    """What a reward is made from. A signal that the reward does not use may be NaN."""

    nli: float
    masked_nli: float
    verifier: float  # from 0 to 1
    coverage: float
    words: int


class Reward(NamedTuple):
    formula: Callable[[Signals], float]
    uses: tuple[str, ...]  # the signals that need a model
    gated: bool = False

    def passes(self, signals: Signals) -> bool:
        return not self.gated or signals.coverage >= COVERAGE_GATE

    def __call__(self, signals: Signals) -> float:
        return self.formula(signals) if self.passes(signals) else 0.0


REWARDS = {
    "additive": Reward(lambda s: 0.5 * s.nli + 0.5 * s.verifier, ("nli", "verifier")),
    "multiplicative": Reward(
        lambda s: 0.7 * s.nli * 0.3 * s.verifier - 0.002 * s.words / 100, ("nli", "verifier"), True
    ),
    "nli": Reward(lambda s: s.nli, ("nli",)),
    "verifier": Reward(lambda s: s.verifier, ("verifier",)),
    "masked": Reward(lambda s: s.masked_nli, ("masked_nli",), True),
}
