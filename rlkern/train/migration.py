"""Finds the held-out rows of a run that began in folder format 2, so that it can resume."""

import json
import random
from collections.abc import Hashable, Sequence

from rlkern.options import InputError
from rlkern.train.algorithm import Algorithm
from rlkern.train.data import Row, holds_pairs, read_rows
from rlkern.train.examples import Example

_COLUMNS = {"search-r1": ("prompt", "question"), "decomposer": ("question", "query", "prompt")}


def _prompt(row: Row, recipe: str) -> tuple[str | tuple[tuple[str, str], ...], Hashable]:
    """A row's prompt as format 2 read it, and what else told it from another row's."""
    if recipe == "hybrid-dpo" and holds_pairs(row):
        chosen = row.prompt("chosen")
        return (() if isinstance(chosen, str) else chosen[:-1]) or row.prompt("prompt"), None
    more = str((row.get("choices"), row.get("answer"))) if recipe == "hybrid-dpo" else None
    return row.prompt(*_COLUMNS.get(recipe, ("question", "problem", "prompt"))), more


def held_out(evaluator: Algorithm, examples: Sequence[Example]) -> list[Example]:
    """A seeded sample of the given held-out rows, or else of the data's distinct prompts."""
    config, folder, rng = evaluator.config, evaluator.trainer.folder, random.Random(0)
    assert folder.record
    recipe, size = folder.record["recipe"], config.eval_size
    if config.eval_data is None:
        rows = list(
            {_prompt(r, recipe): r for r in read_rows(config.data, config.columns)}.values()
        )
        rows = rng.sample(rows, min(size, max(1, len(rows) // 10)))
    elif len(rows := read_rows(config.eval_data, config.columns)) > size:
        rows = rng.sample(rows, size)

    # Format 2's digests cannot be made again, but its first evaluation shows these prompts.
    logged = iter((folder.read("eval-before.jsonl") or "").split("\n")[:-1])
    line = next(logged, None)
    for prompt, _ in (_prompt(row, recipe) for row in rows):  # long ones were not evaluated
        text = json.dumps(prompt if isinstance(prompt, str) else prompt[-1][1], ensure_ascii=False)
        line = next(logged, None) if line and text[1:-1] in line else line
    if line:
        raise InputError(f"the data has changed since the run in {folder.given} began")
    by_place = {example.prompt.place: example for example in examples}
    return [by_place[row.place] for row in rows if row.place in by_place]
