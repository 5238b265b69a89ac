"""What a policy wrote, as the token ids that it sampled. They are never tokenised again."""

from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from rlkern.models.prefixes import Tokens


class Span(NamedTuple):
    text: str
    origin: str  # "model" or "environment"


@dataclass(frozen=True)
class Trajectory:
    """One sequence: a prompt, and then the turns of the model and of its environment."""

    prompt: Tokens
    completion: Tokens = ()  # with its end-of-sequence token, if it has one
    actions: tuple[bool, ...] = ()  # for each of those, whether the model wrote it
    logprobs: tuple[float, ...] = ()  # of the model's tokens, as they were sampled
    spans: tuple[Span, ...] = ()
    stop: str = "length"  # why the model's last turn ended: "eos", "text" or "length"

    @property
    def finished(self) -> bool:
        return self.stop != "length"

    @property
    def length(self) -> int:
        """The number of tokens that the model wrote."""
        return sum(self.actions)

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)

    @property
    def turns(self) -> list[str]:
        """What the model wrote in each turn, and nothing of the environment's."""
        return [span.text for span in self.spans if span.origin == "model"]

    @property
    def runs(self) -> list[tuple[Tokens, bool]]:
        """The completion in stretches, each with whether the model wrote it."""
        stretches = groupby(zip(self.completion, self.actions, strict=True), itemgetter(1))
        return [(tuple(token for token, _ in pairs), action) for action, pairs in stretches]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Trajectory":
        sequences = (
            tuple(fields[name]) for name in ("prompt", "completion", "actions", "logprobs")
        )
        spans = tuple(Span(*span) for span in fields["spans"])
        return cls(*sequences, spans=spans, stop=fields["stop"])  # type: ignore[arg-type,misc]

    def within(self, positions: int | None) -> "Trajectory":
        """Cut where a model's positions run out."""
        if not positions or len(self.completion) <= (room := max(0, positions - len(self.prompt))):
            return self
        kept = {"completion": self.completion[:room], "actions": self.actions[:room]}
        return replace(self, **kept, stop="length")  # type: ignore[arg-type]

    def wrote(
        self, tokens: Tokens, text: str, stop: str, logprobs: tuple[float, ...] = ()
    ) -> "Trajectory":
        longer = self._extended(tokens, Span(text, "model"))
        return replace(longer, logprobs=self.logprobs + logprobs, stop=stop)

    def observed(self, tokens: Tokens, text: str) -> "Trajectory":
        return self._extended(tokens, Span(text, "environment"))

    def _extended(self, tokens: Tokens, span: Span) -> "Trajectory":
        actions = self.actions + (span.origin == "model",) * len(tokens)
        return replace(
            self, completion=self.completion + tokens, actions=actions, spans=(*self.spans, span)
        )
