"""Fills the page's template. Jinja escapes every value."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from rlkern.cli.report import charts, graph
from rlkern.cli.report.runs import Record, RunFolder, is_number
from rlkern.cli.report.stages import held_out_charts, stages

OPENING = "<!doctype html>\n<!-- rlkern report -->\n"
MAX_CHARACTERS = 6000  # shown of one text


def _number(value: Any) -> str:
    if isinstance(value, bool) or not is_number(value):
        return _setting(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _setting(value: Any) -> str:
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shortened(value: Any) -> str:
    text, half = str(value), MAX_CHARACTERS // 2
    if (cut := len(text) - MAX_CHARACTERS) <= 0:
        return text
    return f"{text[:half]}\n[… {cut:,} characters left out …]\n{text[-half:]}"


def _scores(sample: Record) -> Record:
    """Numbers and the gold answer, whether in the row itself or under `scores`."""
    values = sample | sample["scores"] if isinstance(sample.get("scores"), dict) else sample
    return {
        name: value
        for name, value in values.items()
        if (name == "answer" and value) or (is_number(value) and name != "step")
    }


class _Result(NamedTuple):
    run: int
    moment: str
    means: Record
    intervals: Record


def _results(runs: Sequence[RunFolder]) -> list[tuple[list[str], list[_Result]]]:
    """A table for each recipe: its metrics' names, and its rows."""
    tables = defaultdict(list)
    for index, run in enumerate(runs):
        intervals = run.summary.get("intervals", {})
        for moment in dict.fromkeys(["before", *intervals, "after"]):
            if moment in run.summary:
                row = _Result(index, moment, run.summary[moment], intervals.get(moment, {}))
                tables[run.recipe].append(row)
    return [
        (list(dict.fromkeys(name for row in rows for name in row.means)), rows)
        for rows in tables.values()
    ]


def _differing(runs: Sequence[RunFolder], names: Sequence[str]) -> list[str]:
    return [
        name
        for name in names
        if name != "output_dir"
        and len({_setting(run.config[name]) for run in runs if name in run.config}) > 1
    ]


def render(runs: Sequence[RunFolder]) -> str:
    environment = Environment(
        loader=PackageLoader("rlkern.cli.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=_number, setting=_setting, shortened=_shortened, scores=_scores
    )
    environment.globals.update(charts=charts, graphs=graph)
    settings = list(dict.fromkeys(name for run in runs for name in run.config))
    return OPENING + environment.get_template("page.html").render(
        runs=runs,
        results=_results(runs),
        held_out_charts=held_out_charts(runs),
        stages=stages(runs),
        settings=settings,
        differing=_differing(runs, settings),
    )
