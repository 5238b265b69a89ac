"""`rlkern score`: measures a file of explanations, with no training."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import correlation

import torch
from rich.console import Console
from rich.progress import track
from transformers.utils.logging import disable_progress_bar

from rlkern.kernels import resolve_device
from rlkern.options import InputError, option
from rlkern.recipes.hybrid_dpo.config import JudgeConfig
from rlkern.recipes.hybrid_dpo.judges import Judges
from rlkern.recipes.hybrid_dpo.questions import columns, read_question
from rlkern.train.config import PromptConfig, changed_default
from rlkern.train.data import read_rows
from rlkern.train.evaluate import print_table, summarize

_BATCH = 256


@dataclass(frozen=True, kw_only=True)
class Config(JudgeConfig):
    data: str = field(metadata={"help": "rows of question, answer and explanation"})
    columns: str | None = changed_default(PromptConfig, "columns", None)
    output: str | None = option(None, "a new JSONL file for each explanation's scores")


def rank_correlation(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Spearman's, with tied values at their mean rank. None if either side is constant."""
    if min(len(set(first)), len(set(second))) < 2:
        return None

    def ranks(values: Sequence[float]) -> list[float]:
        _, inverse, counts = torch.tensor(values, dtype=torch.float64).unique(
            return_inverse=True, return_counts=True
        )
        return (counts.cumsum(0) - counts / 2)[inverse].tolist()

    return correlation(ranks(first), ranks(second))


def main(config: Config) -> None:
    items = []
    for row in read_rows(config.data, config.columns):
        question = read_question(row)
        if not question.explanations:
            raise row.error("there is no 'explanation' or 'rated_explanations' to score")
        items += [(question, explanation) for explanation in question.explanations]
    disable_progress_bar()
    judges = Judges(config, resolve_device()).loaded()
    scores: list[dict[str, float]] = []
    with ExitStack() as stack:
        try:
            file = config.output and stack.enter_context(open(config.output, "x", encoding="utf-8"))
        except OSError as error:
            raise InputError(f"--output {config.output}: {error.strerror}") from None
        for start in track(range(0, len(items), _BATCH), "score", console=Console(stderr=True)):
            batch = items[start : start + _BATCH]
            scores += judges.metrics(*columns([q for q, _ in batch]), [e.text for _, e in batch])
            for (question, explanation), score in zip(batch, scores[start:], strict=True):
                row_out = {"question": question.statement, "explanation": explanation.text, **score}
                if file:
                    print(json.dumps(row_out, ensure_ascii=False), file=file)

    console = Console(markup=False, highlight=False)
    print_table(console, f"{len(items)} explanations", {"score": summarize(scores)})
    if judges.nli.truncated:
        console.print(f"{judges.nli.truncated} premises were cut to fit the NLI model.")
    rated = [(e.rating, s) for (_, e), s in zip(items, scores, strict=True) if e.rating is not None]
    for name in ("verifier", "nli"):
        rho = rank_correlation([rating for rating, _ in rated], [s[name] for _, s in rated])
        if rho is not None:
            console.print(f"Rank correlation of {name} with {len(rated)} ratings: {rho:.3f}")
