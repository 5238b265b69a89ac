"""The planner's episode: draft a plan, see its search results, then keep or revise it."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from rlkern.messages import Message
from rlkern.recipes.decomposer.protocol import ProtocolConfig, Results
from rlkern.retrieval import Passage, Retriever
from rlkern.rewards.plans import Plan, PlanError, Search, parse_plan, plan_from, read_object
from rlkern.rollout.env import Env


class Planning(Env):
    """Its row has `question` and `rubrics`, of which only the rewards see the rubrics."""

    ends_if_cut_off = True

    def __init__(
        self, row: dict[str, Any], protocol: ProtocolConfig, retriever: Retriever, top_k: int
    ) -> None:
        super().__init__(row)
        self.protocol, self.retriever, self.top_k = protocol, retriever, top_k
        self.draft: Plan | None = None
        self.plan: Plan | None = None  # the final one, which only a valid review sets
        self.error = ""
        self.turns: list[str] = []  # the model's, as they were read
        self.found: dict[str, list[Passage]] = {}  # by query
        self.fetched: list[Passage] = []

    def prompt(self) -> str:
        return f"{self.protocol.plan_instruction}\nQuestion: {self.row['question']}"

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
        if not (isinstance(labels, list) and all(isinstance(label, str) for label in labels)):
            raise PlanError("fetch must be a list of labels")
        self.plan = draft if action == "keep" else plan_from(review["plan"])
        seen = self.results(draft.searches)
        wanted = dict.fromkeys(seen[label] for label in labels if label in seen)
        self.fetched = list(wanted)[: self.protocol.max_fetches]

    def read(self, text: str) -> list[str]:
        """Takes the model's turn, and returns the queries that it adds."""
        self.turns.append(text)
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

    @classmethod
    def advance(cls, envs: Sequence[Self], texts: Sequence[str]) -> list[str | None]:
        """One turn of each episode. All of their new queries go to the retriever in one call."""
        added = [env.read(text) for env, text in zip(envs, texts, strict=True)]
        queries = list(dict.fromkeys(query for new in added for query in new))
        passages = envs[0].retriever.search(queries, envs[0].top_k)
        found = dict(zip(queries, passages, strict=True))
        for env, new in zip(envs, added, strict=True):
            env.found |= {query: found[query] for query in new}
        return [env.message() for env in envs]

    @classmethod
    def reply_all(cls, envs: Sequence[Self], messages: Sequence[Message]) -> list[str | None]:
        return cls.advance(envs, [message["content"] for message in messages])

    def counts(self) -> dict[str, float]:
        return {
            "searches": len(self.plan.searches) if self.plan else 0,
            "revised": self.plan not in (None, self.draft),
            "fetches": len(self.fetched),
        }

    def shown_in_log(self) -> dict[str, Any]:
        if self.plan:
            return {"plan": self.plan.model_dump(mode="json")}
        return {"error": self.error or "a turn did not end within its tokens"}
