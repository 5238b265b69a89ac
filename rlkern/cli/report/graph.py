"""Lays out a plan in SVG units, with a column for each topological wave."""

from dataclasses import dataclass
from graphlib import TopologicalSorter
from textwrap import wrap
from typing import Any

from rlkern.rewards.plans import Aggregate, Answer, PlanError, Search, plan_from

WIDTH, HEIGHT = 196, 70  # of a node
_GAP, _GUTTER = 52, 14  # between columns, and between rows
_COLUMN, _ROW = WIDTH + _GAP, HEIGHT + _GUTTER


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    node: Search | Aggregate | Answer

    @property
    def lines(self) -> list[str]:
        text = self.node.query if isinstance(self.node, Search) else self.node.need
        return wrap(text[:200], 30, max_lines=3, placeholder=" …")


@dataclass(frozen=True)
class Graph:
    width: float
    height: float
    boxes: list[Box]
    arrows: list[tuple[Box, Box, str]]  # source, target and type


def arrow_path(source: Box, target: Box) -> str:
    """An arrow that skips a wave runs between the rows, so that it passes behind no node."""

    def bend(y: float, end_y: float) -> str:
        return f"c24 0 22 {end_y - y} {_GAP - 6} {end_y - y}"

    y, end_y = source.y + HEIGHT / 2, target.y + HEIGHT / 2
    path = f"M{source.x + WIDTH} {y}"
    if target.x - source.x > _COLUMN:
        lane = y + (_ROW / 2 if end_y >= y else -_ROW / 2)
        path, y = f"{path}{bend(y, lane)}H{target.x - _GAP}", lane
    return f"{path}{bend(y, end_y)}h6m-6 -4l6 4l-6 4"


def graph(value: Any) -> Graph | str:
    """The layout, or why the plan is invalid."""
    try:
        plan = plan_from(value)
    except PlanError as error:
        return str(error)
    order, waves = TopologicalSorter(plan.parents), []
    order.prepare()
    while wave := order.get_ready():
        waves.append([node for node in plan.nodes if node.id in wave])
        order.done(*wave)
    rows = max(map(len, waves))
    boxes = {
        node.id: Box(column * _COLUMN, (row + (rows - len(nodes)) // 2) * _ROW, node)
        for column, nodes in enumerate(waves)
        for row, node in enumerate(nodes)
    }
    types = {(edge.source, edge.target): edge.type for edge in plan.edges}
    arrows = [
        (boxes[source], boxes[target], types.get((source, target), "input"))
        for target, sources in plan.parents.items()
        for source in sources
    ]
    width, height = (len(waves) - 1) * _COLUMN + WIDTH, rows * _ROW
    return Graph(width, height, list(boxes.values()), arrows)
