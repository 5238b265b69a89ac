"""The answerer's episode: a turn for each wave of aggregates, and then the cited answer."""

import re
from collections.abc import Collection
from typing import Any

from rlkern.messages import Message
from rlkern.recipes.decomposer.answerer_reward import Execution, citations
from rlkern.recipes.decomposer.planning import Planning
from rlkern.retrieval import Passage
from rlkern.rewards.plans import NODE_ID, Aggregate
from rlkern.rollout.env import Env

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
    return {id: output for id, text in lines.items() if (output := "\n".join(text).strip())}


class Answering(Env):
    """Carries out a finished `Planning`'s plan."""

    ends_if_cut_off = True

    def __init__(self, planning: Planning) -> None:
        super().__init__(planning.row)
        assert planning.plan, "only a valid plan is carried out"
        self.plan, self.planning, self.waves = planning.plan, planning, planning.plan.waves()
        self.outputs: dict[str, str] = {}
        self.shown: dict[str, Passage] = {}
        instruction = planning.protocol.answer_instruction
        self._opening = f"{instruction}\nQuestion: {self.row['question']}\n{self._request()}"

    def prompt(self) -> str:
        return self._opening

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
        new = {label: passage for label, passage in results.items() if label not in self.shown}
        self.shown |= new
        return "\n".join([*self.planning.protocol.listing(new, self.planning.fetched), *tasks])

    def reply(self, message: Message) -> str | None:
        """Takes the model's turn, and returns the next request, or None at the end.

        Nodes that a turn leaves out are asked for again, unless it wrote none at all.
        """
        text = message["content"]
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

    def execution(self) -> Execution:
        return Execution(self.row["question"], self.row["rubrics"], self.plan, self.outputs)

    def counts(self) -> dict[str, float]:
        passages = list(self.cited().values())
        return {"cited": any(passages), "made_up_citations": passages.count(None)}

    def shown_in_log(self) -> dict[str, Any]:
        sources = {label: passage.id for label, passage in self.cited().items() if passage}
        return {
            "plan": self.plan.model_dump(mode="json"),
            "answer": self.answer,
            "sources": sources,
        }
