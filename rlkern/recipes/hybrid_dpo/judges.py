"""The models that score explanations, for training, for evaluation and for `rlkern score`."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property

import torch

from rlkern.nli import NLIScorer
from rlkern.recipes.hybrid_dpo.config import JudgeConfig
from rlkern.rewards.explanations import (
    Signals,
    answer_coverage,
    mask_answer,
    repetition,
    restatement,
)
from rlkern.rewards.verifier import Verifier


class Judges:
    """Each model loads when it is first used."""

    def __init__(self, config: JudgeConfig, device: torch.device) -> None:
        self.config, self.device = config, device

    @cached_property
    def verifier(self) -> Verifier:
        return Verifier(self.config.verifier, device=self.device)

    @cached_property
    def nli(self) -> NLIScorer:
        return NLIScorer(self.config.nli_model, device=self.device)

    @cached_property
    def second_nli(self) -> NLIScorer | None:
        name = self.config.second_nli_model
        return NLIScorer(name, device=self.device) if name else None

    def loaded(self) -> "Judges":
        """Loads all of them now, so that a wrong name stops a run before it starts."""
        _ = self.verifier, self.nli, self.second_nli
        return self

    def signals(
        self,
        questions: Sequence[str],
        answers: Sequence[str],
        texts: Sequence[str],
        wanted: Collection[str],
    ) -> list[Signals]:
        """Of the signals that need a model, only the `wanted` ones are computed."""
        nli = masked_nli = verifier = [math.nan] * len(texts)
        if "nli" in wanted:
            nli = self.nli.entailment(texts, answers).tolist()
        if "masked_nli" in wanted:
            masked_nli = self.nli.entailment(
                list(map(mask_answer, texts, answers)), answers
            ).tolist()
        if "verifier" in wanted:
            ratings = self.verifier(questions, texts)
            verifier = [(rating - 1) / 4 for rating in ratings]
        coverage, words = map(answer_coverage, texts, answers), (len(t.split()) for t in texts)
        return list(map(Signals, nli, masked_nli, verifier, coverage, words))

    def metrics(
        self, questions: Sequence[str], answers: Sequence[str], texts: Sequence[str]
    ) -> list[dict[str, float]]:
        """Every measure of each explanation."""
        signals = self.signals(questions, answers, texts, ("nli", "masked_nli", "verifier"))
        rows = [
            {
                **signal._asdict(),
                "repetition": repetition(text),
                "restatement": restatement(text, answer),
            }
            for signal, text, answer in zip(signals, texts, answers, strict=True)
        ]
        if self.second_nli:
            scores = self.second_nli.entailment(texts, answers).tolist()
            rows = [row | {"second_nli": score} for row, score in zip(rows, scores, strict=True)]
        return rows
