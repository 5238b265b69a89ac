"""What DecomposeR's two rewards share: rubrics, and similarities between a batch's texts."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

Embed = Callable[[Sequence[str]], Tensor]  # texts to unit vectors


class Rubric(NamedTuple):
    description: str
    weight: float = 1.0


def rubric_mean(rubrics: Sequence[Rubric], scores: Iterable[float]) -> float:
    return fmean(scores, [rubric.weight for rubric in rubrics])


class Similarity:
    """Cosines clipped to [0, 1]. Every distinct text is embedded once, in one call."""

    def __init__(self, embed: Embed, texts: Iterable[str]) -> None:
        self.index = {text: i for i, text in enumerate(dict.fromkeys(texts))}
        self.vectors = embed(list(self.index)) if self.index else Tensor()

    def __call__(self, rows: Sequence[str], columns: Sequence[str]) -> Tensor:
        left, right = (self.vectors[[self.index[t] for t in side]] for side in (rows, columns))
        return (left @ right.T).clamp(0, 1)

    def diversity(self, texts: Sequence[str]) -> float:
        """One minus the mean over pairs, or 0 if there is no pair."""
        if (count := len(texts)) < 2:
            return 0.0
        return 1 - self(texts, texts).triu(1).sum().item() / (count * (count - 1) / 2)
