"""What the planner and the answerer are told, and how passages are shown to them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rlkern.options import check_count, option
from rlkern.retrieval import Passage

Results = Mapping[str, Passage]  # by label, such as N1-R2

_PLAN = (
    'Plan the research as JSON {"nodes": [...], "edges": [...]}. Each node has an id, a type and '
    'a need. A "search" node has a query. An "aggregate" node has 2 to 6 key_points, and inputs, '
    'which are ids. The one "answer" node has inputs, and every other node leads to it. An edge '
    "has a source, a target and a type: enables, compares, extends, requires or contextualizes."
)
_REVIEW = (
    'Reply {"action": "keep", "fetch": [...]} or {"action": "revise", "fetch": [...], "plan": '
    "{...}}. In fetch, list the labels of the results to read in full."
)
_ANSWER = (
    "Work through the tasks. For each, write a line that starts with its id and a colon, with a "
    "sentence for each key point. Cite results by their labels, as in [N1-R2]."
)


@dataclass(frozen=True)
class ProtocolConfig:
    plan_instruction: str = option(_PLAN, "asks for a draft plan")
    review_instruction: str = option(_REVIEW, "follows the draft's search results")
    answer_instruction: str = option(_ANSWER, "opens the answerer's prompt")
    snippet_words: int = option(50, "words shown of a search result")
    fetch_words: int = option(600, "words shown of a fetched document")
    max_fetches: int = option(4, "documents that a plan may fetch")

    def check(self) -> None:
        check_count("snippet_words", self.snippet_words)
        check_count("fetch_words", self.fetch_words, at_least=self.snippet_words)
        check_count("max_fetches", self.max_fetches, at_least=0)

    def shown(self, passage: Passage, fetched: Collection[Passage] = ()) -> str:
        limit = self.fetch_words if passage in fetched else self.snippet_words
        # The limit in characters holds for scripts that put no spaces between words.
        return " ".join(passage.text.split()[:limit])[: 12 * limit]

    def listing(self, results: Results, fetched: Collection[Passage] = ()) -> list[str]:
        """One line for each result, so that no passage can pose as another line of the message."""
        return [
            " ".join(f"[{label}] {found.title[:100]}: {self.shown(found, fetched)}".split())
            for label, found in results.items()
        ]
