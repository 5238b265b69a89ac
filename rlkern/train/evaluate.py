"""Held-out results: means with intervals, and the table that shows them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Column, Table

_RESAMPLES = 1000
_Z = 1.959964  # the normal quantile of a 95% interval


class Result(NamedTuple):
    """One held-out row."""

    metrics: dict[str, float]
    log: dict[str, Any]  # its prompt and completion


class Summary(NamedTuple):
    means: dict[str, float]
    intervals: dict[str, list[float]]  # 95%, over rows


def _resampled_means(values: torch.Tensor) -> torch.Tensor:
    rows, generator = values.shape[1], torch.Generator().manual_seed(0)
    draws = (torch.randint(rows, (rows,), generator=generator) for _ in range(_RESAMPLES))
    return torch.stack([values[:, draw].nanmean(1) for draw in draws])


def _bounds(resampled: torch.Tensor) -> torch.Tensor:
    return resampled.nanquantile(torch.tensor([0.025, 0.975], dtype=torch.float64), dim=0)


def _wilson(shares: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Bounds for rates. The bootstrap's are too narrow near 0 and 1, and have no width there."""
    pull = _Z**2 / counts
    centre, reach = shares + pull / 2, (pull * (shares * (1 - shares) + pull / 4)).sqrt()
    return (torch.stack([centre - reach, centre + reach]) / (1 + pull)).clamp(0, 1)


def summarize(rows: Sequence[Mapping[str, float]]) -> Summary:
    """Each metric over the rows that have it."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = [[row.get(name, math.nan) for row in rows] for name in names]
    values = torch.tensor(table, dtype=torch.float64)
    means, known = values.nanmean(1), ~values.isnan()
    is_rate = ((values == 0) | (values == 1) | ~known).all(1)
    counts = known.sum(1, dtype=torch.float64)
    bounds = _wilson(means, counts).where(is_rate, _bounds(_resampled_means(values)))
    return Summary(
        dict(zip(names, means.tolist(), strict=True)),
        dict(zip(names, bounds.T.tolist(), strict=True)),
    )


def ratio_summary(sums: Sequence[float], counts: Sequence[float]) -> tuple[float, list[float]]:
    """The mean over items, of which each row has its own number, and its interval over rows."""
    means = _resampled_means(torch.tensor([sums, counts], dtype=torch.float64))
    return sum(sums) / sum(counts), _bounds(means[:, 0] / means[:, 1]).tolist()


def print_table(console: Console, title: str, columns: Mapping[str, Summary]) -> None:
    def cell(column: Summary, name: str) -> str:
        if name not in column.means:
            return ""
        return "{:.3f} [{:.3f}, {:.3f}]".format(column.means[name], *column.intervals[name])

    names = Column("metric", no_wrap=True)
    table = Table(names, *columns, title=title, caption="mean [95% interval]")
    for name in dict.fromkeys(name for column in columns.values() for name in column.means):
        table.add_row(name, *(cell(column, name) for column in columns.values()))
    console.print(table)
