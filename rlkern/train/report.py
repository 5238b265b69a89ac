"""Means with bootstrap intervals, and the table that shows them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Column, Table

Samples = Mapping[str, Sequence[float]]  # a metric's value for each row
_RESAMPLES = 1000


class Summary(NamedTuple):
    means: dict[str, float]
    intervals: dict[str, list[float]]  # 95%, by the percentile bootstrap over rows


def by_name(rows: Sequence[Mapping[str, float]]) -> Samples:
    return {name: [row[name] for row in rows] for name in rows[0]}


def _resampled_means(values: torch.Tensor) -> torch.Tensor:
    rows, generator = values.shape[1], torch.Generator().manual_seed(0)
    draws = (torch.randint(rows, (rows,), generator=generator) for _ in range(_RESAMPLES))
    return torch.stack([values[:, draw].mean(1) for draw in draws])


def _bounds(resampled: torch.Tensor) -> torch.Tensor:
    return resampled.nanquantile(torch.tensor([0.025, 0.975], dtype=torch.float64), dim=0)


def summarize(samples: Samples) -> Summary:
    values = torch.tensor(list(samples.values()), dtype=torch.float64)
    return Summary(
        dict(zip(samples, values.mean(1).tolist(), strict=True)),
        dict(zip(samples, _bounds(_resampled_means(values)).T.tolist(), strict=True)),
    )


def ratio_summary(sums: Sequence[float], counts: Sequence[float]) -> tuple[float, list[float]]:
    """The mean over items, of which each row has its own number, and its interval over rows."""
    means = _resampled_means(torch.tensor([sums, counts], dtype=torch.float64))
    return sum(sums) / sum(counts), _bounds(means[:, 0] / means[:, 1]).tolist()


def print_table(console: Console, title: str, columns: Mapping[str, Summary]) -> None:
    names = Column("metric", no_wrap=True)
    table = Table(names, *columns, title=title, caption="mean [95% bootstrap interval]")
    for name in next(iter(columns.values())).means:
        cells = [(column.means[name], *column.intervals[name]) for column in columns.values()]
        table.add_row(name, *("{:.3f} [{:.3f}, {:.3f}]".format(*cell) for cell in cells))
    console.print(table)
