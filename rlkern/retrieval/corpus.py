"""Reads the passages that a recipe searches."""

from rlkern.retrieval import Passage
from rlkern.train.data import Row, read_rows


def _passage(row: Row, position: int) -> Passage:
    id = row.text("id") if row.has("id") else str(position)
    if row.has("contents"):
        return Passage.from_contents(id, row.text("contents"))
    return Passage(id, row.text("title") if row.has("title") else "", row.text("contents", "text"))


def read_corpus(path: str) -> list[Passage]:
    """Rows hold `contents`, as in Search-R1, or `text` and an optional `title`."""
    return [_passage(row, position) for position, row in enumerate(read_rows(path))]
