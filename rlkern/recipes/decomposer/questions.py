"""Research questions and their rubrics, from a file or generated."""

from typing import Any

from rlkern.recipes.decomposer.similarity import Rubric
from rlkern.train.data import Row


def _rubric(row: Row, item: Any) -> Rubric:
    fields = item if isinstance(item, dict) else {"description": item}
    weight = fields.get("weight")
    weight = 1 if weight is None else weight  # Parquet fills a missing key with null
    if isinstance(weight, bool) or not (isinstance(weight, int | float) and 0 <= weight <= 1e9):
        raise row.error(f"'rubrics.weight' must be a number from 0 to 1e9, not {weight!r:.40}")
    return Rubric(row.checked("rubrics.description", fields.get("description")), float(weight))


def read_question(row: Row) -> dict[str, Any]:
    """With no rubric, the question stands in."""
    text = row.text("question", "query", "prompt")
    rubrics = [_rubric(row, item) for item in row.items("rubrics")] or [Rubric(text)]
    if not (weighted := tuple(rubric for rubric in rubrics if rubric.weight)):
        raise row.error("every rubric has a weight of 0")
    return {"question": text, "rubrics": weighted}
