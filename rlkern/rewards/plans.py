"""DecomposeR's plan: a typed graph of searches, aggregations and one answer."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, StringConstraints, ValidationError, model_validator
from pydantic_core import from_json

MAX_CHARACTERS = 32_000
MAX_NESTING = 8
MAX_NODES = 64
NODE_ID = r"[A-Za-z0-9_]{1,32}"

_Id = Annotated[str, StringConstraints(pattern=f"^{NODE_ID}$")]
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Inputs = Annotated[tuple[_Id, ...], Field(min_length=1)]
# The closing quote is optional, or each quote of an unclosed string would start a new scan.
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?', re.DOTALL)


class PlanError(ValueError):
    """Why a plan is invalid."""


class Search(BaseModel, frozen=True):
    id: _Id
    type: Literal["search"] = "search"
    need: _Text
    query: _Text


class Aggregate(BaseModel, frozen=True):
    id: _Id
    type: Literal["aggregate"] = "aggregate"
    need: _Text
    key_points: tuple[_Text, ...] = Field(min_length=2, max_length=6)
    inputs: _Inputs


class Answer(BaseModel, frozen=True):
    id: _Id
    type: Literal["answer"] = "answer"
    need: _Text
    inputs: _Inputs


class Edge(BaseModel, frozen=True):
    source: _Id
    target: _Id
    type: Literal["enables", "compares", "extends", "requires", "contextualizes"]


class Plan(BaseModel, frozen=True):
    nodes: tuple[Annotated[Search | Aggregate | Answer, Field(discriminator="type")], ...]
    edges: tuple[Edge, ...] = ()

    @property
    def searches(self) -> list[Search]:
        return [node for node in self.nodes if isinstance(node, Search)]

    @property
    def aggregates(self) -> list[Aggregate]:
        return [node for node in self.nodes if isinstance(node, Aggregate)]

    @property
    def answer(self) -> Answer:
        return next(node for node in self.nodes if isinstance(node, Answer))

    @property
    def branches(self) -> list[Aggregate]:
        """The aggregates that feed the answer directly."""
        parents = self.parents[self.answer.id]
        return [node for node in self.aggregates if node.id in parents]

    @cached_property
    def parents(self) -> dict[str, list[str]]:
        """Each node's inputs and incoming edges together, without repeats."""
        found = {node.id: dict.fromkeys(getattr(node, "inputs", ())) for node in self.nodes}
        for edge in self.edges:
            found[edge.target][edge.source] = None
        return {id: list(parents) for id, parents in found.items()}

    @property
    def child_counts(self) -> Counter[str]:
        return Counter(parent for parents in self.parents.values() for parent in parents)

    def waves(self) -> list[list[Aggregate]]:
        """The aggregates, grouped so that each depends only on those of earlier waves."""
        aggregates, depth = self.aggregates, dict[str, int]()
        counted = {node.id for node in aggregates}
        for id in TopologicalSorter(self.parents).static_order():
            depth[id] = max((depth[parent] for parent in self.parents[id]), default=0) + (
                id in counted
            )
        levels = range(1, max(depth.values()) + 1)
        return [[node for node in aggregates if depth[node.id] == level] for level in levels]

    def _problems(self) -> Iterable[str]:
        """Each check relies on those before it, so only the first problem may be read."""
        if len(self.nodes) > MAX_NODES:
            yield f"there are over {MAX_NODES} nodes"
        ids = Counter(node.id for node in self.nodes)
        yield from (f"node {id}: the id is used twice" for id in ids if ids[id] > 1)
        if not self.searches:
            yield "there is no search node"
        if len(answers := [node.id for node in self.nodes if isinstance(node, Answer)]) != 1:
            yield f"there must be one answer node, not {' and '.join(answers) or 'none'}"
        for edge in self.edges:
            unknown = (id for id in (edge.source, edge.target) if id not in ids)
            yield from (f"edge {edge.source} -> {edge.target}: no node {id}" for id in unknown)
        for id, parents in self.parents.items():
            yield from (f"node {id}: no node {parent}" for parent in parents if parent not in ids)
            if answers[0] in parents:
                yield f"node {id}: it depends on the answer, {answers[0]}"
        try:
            TopologicalSorter(self.parents).prepare()
        except CycleError as error:
            yield f"node {error.args[1][0]}: it is on the cycle {' -> '.join(error.args[1])}"
        # With no cycle, every path ends at a node that has no children.
        ends = (id for id in ids if id not in self.child_counts and id != answers[0])
        yield from (f"node {id}: it has no path to the answer" for id in ends)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for problem in self._problems():
            raise PlanError(problem)
        return self


def read_object(text: str) -> dict[str, Any]:
    """The JSON object from the first `{` of `text` to its last `}`, within the limits."""
    if len(text) > MAX_CHARACTERS:
        raise PlanError(f"there are over {MAX_CHARACTERS} characters")
    if not 0 <= (start := text.find("{")) < (end := text.rfind("}")):
        raise PlanError("there is no JSON object")
    body = text[start : end + 1]
    depths = accumulate((char in "[{") - (char in "]}") for char in _STRING.sub("", body))
    if max(depths) > MAX_NESTING:
        raise PlanError(f"it is nested over {MAX_NESTING} deep")
    try:
        return from_json(body.encode(), allow_inf_nan=False)
    except ValueError as error:
        raise PlanError(f"not valid JSON ({error})") from None


def _explained(error: ValidationError, value: Any) -> str:
    first = error.errors()[0]
    match first["loc"]:
        case ():
            return first["msg"].removeprefix("Value error, ")
        case ("nodes", int(index), *rest):
            node = value["nodes"][index]
            id = node.get("id") if isinstance(node, dict) else None
            name = id if isinstance(id, str) and re.fullmatch(NODE_ID, id) else f"#{index + 1}"
            return ": ".join([f"node {name}", *map(str, rest[1:2]), first["msg"]])
        case ("edges", int(index), *rest):
            return ": ".join([f"edge #{index + 1}", *map(str, rest), first["msg"]])
    return f"{first['loc'][0]}: {first['msg']}"


def plan_from(value: Any) -> Plan:
    try:
        return Plan.model_validate(value)
    except ValidationError as error:
        raise PlanError(_explained(error, value)) from None


def parse_plan(text: str) -> Plan:
    """Raises `PlanError`, which names the node at fault."""
    return plan_from(read_object(text))
