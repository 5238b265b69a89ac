"""Reads the passages that a recipe searches."""

from collections.abc import Sequence

from rlkern.retrieval import Passage, RetrievalConfig, Retriever, build_retrievers
from rlkern.train.data import Row, read_rows
from rlkern.train.examples import digest
from rlkern.train.trainer import Trainer


def _passage(row: Row, position: int) -> Passage:
    id = row.text("id") if row.has("id") else str(position)
    if row.has("contents"):
        return Passage.from_contents(id, row.text("contents"))
    return Passage(id, row.text("title") if row.has("title") else "", row.text("contents", "text"))


def read_corpus(path: str) -> list[Passage]:
    """Rows hold `contents`, as in Search-R1, or `text` and an optional `title`."""
    return [_passage(row, position) for position, row in enumerate(read_rows(path))]


def retrievers_for(
    trainer: Trainer, config: RetrievalConfig, example: Sequence[Passage] | None
) -> tuple[Retriever, Retriever]:
    """For training and for evaluation, over `--corpus` or else a recipe's example."""
    passages = read_corpus(config.corpus) if config.corpus else example
    trainer.inputs["corpus"] = digest(map(ascii, passages or ()))
    return build_retrievers(config, passages, trainer.ranks.device, trainer.config.seed)
