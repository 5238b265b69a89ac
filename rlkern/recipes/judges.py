"""The models that score explanations, for training, for evaluation and for `rlkern score`."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from rlkern.nli import NLIScorer
from rlkern.options import option
from rlkern.recipes.questions import Question
from rlkern.rewards.explanations import (
    Signals,
    answer_coverage,
    mask_answer,
    repetition,
    restatement,
)
from rlkern.rewards.verifier import Verifier
from rlkern.train.config import DEFAULT_MODEL


@dataclass(frozen=True)
class JudgeConfig:
    nli_model: str = option("cross-encoder/nli-deberta-v3-small", "the NLI model of the reward")
    second_nli_model: str = option(
        "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli", "used only to evaluate; '' for none"
    )
    verifier: str = option(DEFAULT_MODEL, "a causal LM, a reward model, or module:function")


class Judges:
    def __init__(self, config: JudgeConfig, device: torch.device) -> None:
        self.verifier = Verifier(config.verifier, device=device)
        self.nli = NLIScorer(config.nli_model, device=device)
        second = config.second_nli_model
        self.second_nli = NLIScorer(second, device=device) if second else None

    def signals(
        self, questions: Sequence[Question], texts: Sequence[str], wanted: Collection[str]
    ) -> list[Signals]:
        """Of the signals that need a model, only the `wanted` ones are computed."""
        answers = [question.answer for question in questions]
        nli = masked_nli = verifier = [math.nan] * len(texts)
        if "nli" in wanted:
            nli = self.nli.entailment(texts, answers).tolist()
        if "masked_nli" in wanted:
            masked_nli = self.nli.entailment(
                list(map(mask_answer, texts, answers)), answers
            ).tolist()
        if "verifier" in wanted:
            ratings = self.verifier([question.statement for question in questions], texts)
            verifier = [(rating - 1) / 4 for rating in ratings]
        coverage, words = map(answer_coverage, texts, answers), (len(t.split()) for t in texts)
        return list(map(Signals, nli, masked_nli, verifier, coverage, words))

    def metrics(
        self, questions: Sequence[Question], texts: Sequence[str]
    ) -> list[dict[str, float]]:
        """Every measure of each explanation."""
        answers = [question.answer for question in questions]
        signals = self.signals(questions, texts, ("nli", "masked_nli", "verifier"))
        rows = [
            {
                **own._asdict(),
                "repetition": repetition(text),
                "restatement": restatement(text, answer),
            }
            for own, text, answer in zip(signals, texts, answers, strict=True)
        ]
        if self.second_nli:
            scores = self.second_nli.entailment(texts, answers).tolist()
            rows = [row | {"second_nli": score} for row, score in zip(rows, scores, strict=True)]
        return rows
