"""Search-R1's environment: the model thinks, searches and answers, in tagged blocks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rlkern.models.prefixes import Tokens
from rlkern.models.text import encode_text, shortened
from rlkern.retrieval import Passage, Retriever
from rlkern.rewards.search import Response, read_turns
from rlkern.rollout.rollouts import Rollouts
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


def information(tokenizer: object, passages: Sequence[Passage], tokens: int) -> str:
    """The block that follows a search. Passages share the `tokens`, and the tags are never cut."""
    lines = [
        _TAG_START.sub("< ", " ".join(f"Doc {i}(Title: {own.title}) {own.text}".split()))
        for i, own in enumerate(passages, 1)
    ]
    # The shortest goes first, and leaves what it does not need to the rest.
    for done, i in enumerate(sorted(range(len(lines)), key=lambda i: len(lines[i]))):
        lines[i] = shortened(tokenizer, lines[i], tokens // (len(lines) - done))
        tokens = max(0, tokens - len(encode_text(tokenizer, lines[i])))
    return _OPEN + "\n".join(lines) + _CLOSE


def response(trajectory: Trajectory) -> Response:
    """Read by who wrote each span, so nothing that a passage holds can count as the model's."""
    replies = [span.text for span in trajectory.spans if span.origin != "model"]
    passages = [None if own == RETRY else own[len(_OPEN) : -len(_CLOSE)] for own in replies]
    return read_turns(trajectory.turns, passages)


def searches(trajectory: Trajectory) -> int:
    return sum(span.origin != "model" and span.text != RETRY for span in trajectory.spans)


@dataclass(frozen=True)
class SearchEnvironment:
    retriever: Retriever
    top_k: int
    max_turns: int  # that may search; one more may only answer
    turn_tokens: int
    observation_tokens: int

    def play(
        self, rollouts: Rollouts, prompts: Sequence[Tokens], seeds: Sequence[int]
    ) -> list[Trajectory]:
        def respond(turn: int, going: dict[int, Trajectory]) -> dict[int, str]:
            if turn == self.max_turns:
                return {}
            actions = {i: action(own.turns[-1]) for i, own in going.items()}
            queries = {i: own[1] for i, own in actions.items() if own and own[0] == "search"}
            distinct = list(dict.fromkeys(queries.values()))
            found = self.retriever.search(distinct, self.top_k)
            blocks = {
                query: information(rollouts.policy.tokenizer, passages, self.observation_tokens)
                for query, passages in zip(distinct, found, strict=True)
            }
            retries = {i: RETRY for i, own in actions.items() if own is None}
            return retries | {i: blocks[query] for i, query in queries.items()}

        stop = ("</search>", "</answer>")
        return rollouts.sample(prompts, seeds, self.turn_tokens, stop=stop, respond=respond)
