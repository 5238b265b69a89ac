"""The planner's episode: draft a plan, see its search results, then keep or revise it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rlkern.recipes.research.protocol import ProtocolConfig, Results
from rlkern.retrieval import Passage, Retriever
from rlkern.rewards.plans import Plan, PlanError, Search, parse_plan, plan_from, read_object


def plan_prompt(protocol: ProtocolConfig, question: str) -> str:
    return f"{protocol.plan_instruction}\nQuestion: {question}"


@dataclass
class Planning:
    protocol: ProtocolConfig
    draft: Plan | None = None
    plan: Plan | None = None  # the final one, which only a valid review sets
    error: str = ""
    found: dict[str, list[Passage]] = field(default_factory=dict)  # by query
    fetched: list[Passage] = field(default_factory=list)

    def results(self, searches: Iterable[Search]) -> Results:
        return {
            f"{node.id}-R{rank}": passage
            for node in searches
            for rank, passage in enumerate(self.found[node.query], 1)
        }

    def _review(self, draft: Plan, text: str) -> None:
        review = read_object(text)
        action, labels = review.get("action"), review.get("fetch", [])
        if action not in ("keep", "revise"):
            raise PlanError('action must be "keep" or "revise"')
        if action == "revise" and not isinstance(review.get("plan"), dict):
            raise PlanError("a revision needs a plan")
        if not (isinstance(labels, list) and all(isinstance(own, str) for own in labels)):
            raise PlanError("fetch must be a list of labels")
        self.plan = draft if action == "keep" else plan_from(review["plan"])
        seen = self.results(draft.searches)
        wanted = dict.fromkeys(seen[label] for label in labels if label in seen)
        self.fetched = list(wanted)[: self.protocol.max_fetches]

    def read(self, text: str) -> list[str]:
        """Takes the model's turn, and returns the queries that it adds."""
        try:
            if self.draft:
                self._review(self.draft, text)
            else:
                self.draft = parse_plan(text)
        except PlanError as error:
            self.error = f"{'review' if self.draft else 'draft'}: {error}"
            return []
        searches = (self.plan or self.draft).searches
        return [node.query for node in searches if node.query not in self.found]

    def message(self) -> str | None:
        """What the environment says next, or None at the end."""
        if self.plan or self.error or not self.draft:
            return None
        lines = self.protocol.listing(self.results(self.draft.searches)) or ["No results."]
        return "\n".join([*lines, self.protocol.review_instruction])


def advance(
    episodes: Sequence[Planning], texts: Sequence[str], retriever: Retriever, k: int
) -> list[str | None]:
    """One turn of each episode. All of their new queries go to the retriever in one call."""
    added = [episode.read(text) for episode, text in zip(episodes, texts, strict=True)]
    queries = list(dict.fromkeys(query for own in added for query in own))
    found = dict(zip(queries, retriever.search(queries, k), strict=True))
    for episode, own in zip(episodes, added, strict=True):
        episode.found |= {query: found[query] for query in own}
    return [episode.message() for episode in episodes]
