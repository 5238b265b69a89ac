"""The sampler interface, and how a sampler is chosen."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

from rlkern.models.network import Network
from rlkern.models.prefixes import Tokens
from rlkern.options import InputError, check_count, check_number, imported

if TYPE_CHECKING:
    from rlkern.models.policy import Policy

_BATCH_ROWS = 64


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. As in transformers: the temperature, then top-k, top-p and min-p."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    stop: tuple[str, ...] = ()  # a completion ends with the token that completes one of these
    top_k: int = 0  # 0 keeps all
    min_p: float = 0.0  # as a share of the likeliest token's probability

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, at_least=0)
        check_number("top_p", self.top_p, above=0, at_most=1)
        check_count("top_k", self.top_k, at_least=0)
        check_number("min_p", self.min_p, at_least=0, at_most=1)
        if "" in self.stop:
            raise InputError("a stop text must not be empty")


class Request(NamedTuple):
    prompt: Tokens
    max_tokens: int
    seed: int  # a row's draws depend on nothing else, such as its batch or its rank


class Completion(NamedTuple):
    tokens: Tokens  # with the end-of-sequence token, if there is one
    logprobs: tuple[float, ...]  # after the temperature, over the whole vocabulary
    stop: str  # "eos", "text" or "length"


class Source(Protocol):
    """What the built-in engine needs of a `Policy`. Another owner of a model can supply it too."""

    def decode(self, tokens: Sequence[int]) -> str:
        """Only for stop texts."""

    @property
    def eos_ids(self) -> Collection[int]: ...

    def replica(self) -> Network:
        """A copy of the model with no weights, which the engine may change."""

    def weights(self) -> Iterable[tuple[str, Tensor]]:
        """Each parameter of the replica, whole. The engine only reads them."""

    def autocast(self) -> AbstractContextManager[Any]: ...


class Sampler(Protocol):
    """Turns requests into completions, in one running batch that rows join and leave.

    If it also has a `close`, the trainer calls that when it is done with it.
    """

    path: str  # one line: which engine this is, and the reason for any fallback
    exact: bool  # false if the loss must correct for the sampler, by importance weights

    def loaded(self) -> AbstractContextManager[Any]:
        """A round of sampling with the policy's weights as they are now.

        Every rank enters it together. Leaving it drops the rows that have not ended.
        """

    def advance(
        self, requests: Mapping[Hashable, Request], settings: Sampling
    ) -> dict[Hashable, Completion]:
        """Adds `requests`, to be drawn by `settings`, and runs until at least one row has ended.

        Returns the rows that have ended, by their keys; or nothing, if no row is left.
        """

    def metrics(self) -> dict[str, float]:
        """Figures for the log, since the last call."""


def generate(sampler: Any, requests: Sequence[Request], settings: Sampling) -> list[Completion]:
    """One completion for each request, in order. No other row may be running."""
    ended = sampler.advance(dict(enumerate(requests)), settings)
    while len(ended) < len(requests):
        ended |= sampler.advance({}, settings)
    return [ended[index] for index in range(len(requests))]


class Meter:
    """Counts a sampler's work, for `Sampler.metrics`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.seconds = 0.0
        self.tokens = 0
        self.places = 0  # the tokens that a full batch would have given in the same steps
        self.dropped = 0  # rows that lost their place in a full cache

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.seconds += perf_counter() - start

    def read(self) -> dict[str, float]:
        found = {}
        if self.tokens:
            found["sampling/tokens_per_second"] = self.tokens / self.seconds
            found["sampling/batch_fill"] = self.tokens / self.places
            found["sampling/dropped_rows"] = self.dropped
        self.reset()
        return found


class Batched:
    """A `Sampler` from a user's object with `loaded` and `generate`, which gets whole batches."""

    def __init__(
        self, engine: Any, rows: int | None, name: str, meter: Meter | None = None
    ) -> None:
        self.engine, self.rows, self.meter = engine, rows or _BATCH_ROWS, meter or Meter()
        self.path = f"{name}, in batches of {self.rows}"
        self.exact = getattr(engine, "exact", True)
        self.waiting: dict[Hashable, tuple[Request, Sampling]] = {}

    @contextmanager
    def loaded(self) -> Iterator[None]:
        try:
            with self.engine.loaded():
                yield
        finally:
            self.waiting.clear()

    def advance(
        self, requests: Mapping[Hashable, Request], settings: Sampling
    ) -> dict[Hashable, Completion]:
        self.waiting |= {key: (request, settings) for key, request in requests.items()}
        if not self.waiting:
            return {}
        _, oldest = next(iter(self.waiting.values()))
        keys = [key for key, (_, asked) in self.waiting.items() if asked == oldest][: self.rows]
        with self.meter.timing():
            replies = list(self.engine.generate([self.waiting.pop(key)[0] for key in keys], oldest))
        if len(replies) != len(keys):
            raise InputError(
                f"the sampler gave {len(replies)} completions for {len(keys)} requests"
            )
        lengths = [len(tokens) for tokens, _, _ in replies]
        self.meter.tokens += sum(lengths)
        self.meter.places += self.rows * max(lengths)
        return {
            key: Completion(tuple(tokens), tuple(logprobs), stop)
            for key, (tokens, logprobs, stop) in zip(keys, replies, strict=True)
        }

    def metrics(self) -> dict[str, float]:
        return self.meter.read()


def make_sampler(name: str | None, policy: "Policy", rows: int | None) -> Sampler:
    """The built-in engine for None, vLLM for "vllm", or the user's `module:function`.

    `rows` is the most rows at a time. With None, each engine chooses.
    """
    if name is None:
        from rlkern.rollout.local import Engine

        return Engine(policy, rows)
    if name == "vllm":
        from rlkern.rollout.vllm import VLLM

        return VLLM(policy, rows)
    engine = imported("sampler", name)(policy)
    return engine if hasattr(engine, "advance") else Batched(engine, rows, name)
