"""Search-R1's environment: the model thinks, searches and answers, in tagged blocks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from rlkern.messages import Message
from rlkern.models.chat import Chat
from rlkern.retrieval import Passage, Retriever
from rlkern.rewards.search import Response, SearchWeights, is_correct, read_turns, retrieved
from rlkern.rollout.env import Env
from rlkern.rollout.trajectory import Trajectory

INSTRUCTION = (
    "Reason inside <think> </think>. To look something up, write <search>query</search>; the "
    "results come back inside <information> </information>. Finish with a short "
    "<answer>answer</answer>.\nQuestion: "
)
RETRY = "\nThat was not an action. Close a query with </search>, or an answer with </answer>.\n"
_OPEN, _CLOSE = "\n\n<information>", "</information>\n\n"
_TAG_START = re.compile(r"<(?=/?(?:think|search|information|answer)>)")


def action(turn: str) -> tuple[str, str] | None:
    """ "search" or "answer", and its text, if the turn ends with such a block."""
    end, kind = max((turn.rfind(f"</{kind}>"), kind) for kind in ("search", "answer"))
    _, opened, text = turn[: max(end, 0)].rpartition(f"<{kind}>")
    return (kind, text.strip()) if opened and (text.strip() or kind == "answer") else None


def information(chat: Chat, passages: Sequence[Passage], tokens: int) -> str:
    """The block that follows a search. Passages share the `tokens`, and the tags are never cut."""
    lines = [
        _TAG_START.sub("< ", " ".join(f"Doc {i}(Title: {found.title}) {found.text}".split()))
        for i, found in enumerate(passages, 1)
    ]
    # The shortest goes first, and leaves what it does not need to the rest.
    for done, i in enumerate(sorted(range(len(lines)), key=lambda i: len(lines[i]))):
        lines[i] = chat.defused(chat.shortened(lines[i], tokens // (len(lines) - done)))
        tokens = max(0, tokens - len(chat.text(lines[i])))
    return _OPEN + "\n".join(lines) + _CLOSE


def response(trajectory: Trajectory) -> Response:
    """Read by who wrote each span, so nothing that a passage holds can count as the model's."""
    replies = [span.text for span in trajectory.spans if span.origin != "model"]
    passages = [None if text == RETRY else text[len(_OPEN) : -len(_CLOSE)] for text in replies]
    return read_turns(trajectory.turns, passages)


def searches(trajectory: Trajectory) -> int:
    return sum(span.origin != "model" and span.text != RETRY for span in trajectory.spans)


@dataclass(frozen=True)
class Library:
    """Turns queries into information blocks, with one call to the retriever."""

    retriever: Retriever
    top_k: int
    tokens: int  # that a block's passages share

    def blocks(self, chat: Chat, queries: Sequence[str]) -> list[str]:
        distinct = list(dict.fromkeys(queries))
        found = zip(distinct, self.retriever.search(distinct, self.top_k), strict=True)
        blocks = {query: information(chat, passages, self.tokens) for query, passages in found}
        return [blocks[query] for query in queries]


class SearchEnv(Env):
    """Its row has `prompt`, as text or messages, and `answers`."""

    inline = True
    stop = ("</search>", "</answer>")

    def __init__(self, row: dict[str, Any], library: Library) -> None:
        super().__init__(row)
        self.library = library

    def prompt(self) -> str | list[Message]:
        """A chat prompt, as in Search-R1's own files, already holds its instruction."""
        prompt = self.row["prompt"]
        return INSTRUCTION + prompt if isinstance(prompt, str) else prompt

    @classmethod
    def reply_all(cls, envs: Sequence[Self], messages: Sequence[Message]) -> list[str | None]:
        actions = {i: action(messages[i]["content"]) for i, e in enumerate(envs) if not e.last_turn}
        queries = {i: act[1] for i, act in actions.items() if act and act[0] == "search"}
        blocks = envs[0].library.blocks(envs[0].chat, list(queries.values()))
        replies = {i: RETRY for i, act in actions.items() if act is None}
        replies |= zip(queries, blocks, strict=True)
        return [replies.get(i) for i in range(len(envs))]

    def reward(self, weights: SearchWeights) -> float:
        episode, golds = self.episode, self.row["answers"]
        read = response(episode.trajectory)
        episode.correct, episode.log["answers"] = is_correct(read, golds), golds
        episode.metrics |= {
            "exact_match": episode.correct,
            "format_rate": read.valid,
            "searches": searches(episode.trajectory),
            "retrieved": retrieved(read, golds),
        }
        return weights.reward(read, golds)
