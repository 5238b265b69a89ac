"""The answerer's episode: a turn for each wave of aggregates, and then the cited answer."""

import re
from collections.abc import Collection

from rlkern.recipes.research.planning import Planning
from rlkern.retrieval import Passage
from rlkern.rewards.answerer import citations
from rlkern.rewards.plans import NODE_ID, Aggregate

_HEADING = re.compile(rf"({NODE_ID}):(.*)")


def _outputs(text: str, ids: Collection[str]) -> dict[str, str]:
    """Each node's text runs from the line that starts with its id to the next such line."""
    lines: dict[str, list[str]] = {}
    current: list[str] = []
    for line in text.splitlines():
        if (heading := _HEADING.fullmatch(line.strip())) and heading[1] in ids:
            current = lines[heading[1]] = [heading[2]]
        else:
            current.append(line)
    return {id: output for id, own in lines.items() if (output := "\n".join(own).strip())}


class Answering:
    def __init__(self, question: str, planning: Planning) -> None:
        assert planning.plan, "only a valid plan is carried out"
        self.plan, self.planning, self.waves = planning.plan, planning, planning.plan.waves()
        self.outputs: dict[str, str] = {}
        self.shown: dict[str, Passage] = {}
        instruction = planning.protocol.answer_instruction
        self.prompt = f"{instruction}\nQuestion: {question}\n{self._request()}"

    def _task(self, node: Aggregate) -> str:
        sources, points = ", ".join(self.plan.parents[node.id]), "; ".join(node.key_points)
        return " ".join(f"{node.id} (from {sources}): {node.need}. Cover: {points}".split())

    def _request(self) -> str:
        """A result is shown once, in the first turn that needs it."""
        searches, answer = self.plan.searches, self.plan.answer
        if self.waves:
            needed = {id for node in self.waves[0] for id in self.plan.parents[node.id]}
            searches = [node for node in searches if node.id in needed]
            tasks = [self._task(node) for node in self.waves[0]]
        else:
            sources = ", ".join(self.plan.parents[answer.id])
            tasks = [f"Now write the final answer, with citations (from {sources}): {answer.need}"]
        results = self.planning.results(searches)
        new = {label: own for label, own in results.items() if label not in self.shown}
        self.shown |= new
        return "\n".join([*self.planning.protocol.listing(new, self.planning.fetched), *tasks])

    def respond(self, text: str) -> str | None:
        """Takes the model's turn, and returns the next request, or None at the end.

        Nodes that a turn leaves out are asked for again, unless it wrote none at all.
        """
        if not self.waves:
            self.outputs[self.plan.answer.id] = text
            return None
        wave = self.waves.pop(0)
        if not (written := _outputs(text, {node.id for node in wave})):
            return None
        self.outputs |= written
        if left := [node for node in wave if node.id not in written]:
            self.waves.insert(0, left)
        return self._request()

    @property
    def answer(self) -> str:
        return self.outputs.get(self.plan.answer.id, "")

    def cited(self) -> dict[str, Passage | None]:
        """The answer's citations. A label that the model made up has no passage."""
        return {label: self.shown.get(label) for label in citations(self.answer)}
