"""A request while it is being sampled, and the rules by which it ends."""

import math
from collections.abc import Hashable, Sequence
from random import Random

import numpy as np

from rlkern.models.prefixes import Tokens
from rlkern.options import DivergedError
from rlkern.rollout.sampler import Completion, Request, Sampling, Source


class Row:
    """A request and the tokens drawn for it so far.

    Its random numbers come from its own seed, two a token. So its tokens do not depend on its
    batch, or on whether it was dropped from the cache on the way.
    """

    def __init__(self, key: Hashable, request: Request, settings: Sampling) -> None:
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("a request needs a prompt, and room for at least one token")
        self.key, self.prompt, self.settings = key, tuple(request.prompt), settings
        self.end = len(request.prompt) + request.max_tokens  # its greatest length
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.stop: str | None = None
        self.line = 0  # of the decoder's table, while it runs
        self.path = np.empty(0, np.int32)  # its slots in the cache, some not written yet
        self._random = Random(request.seed)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def context(self) -> Tokens:
        return self.prompt + tuple(self.tokens)

    @property
    def newest(self) -> int:
        """The token that the next step runs."""
        return (self.tokens or self.prompt)[-1]

    @property
    def completion(self) -> Completion:
        assert self.stop, "the row has not ended"
        return Completion(tuple(self.tokens), tuple(self.logprobs), self.stop)

    def uniforms(self, tokens: int) -> list[float]:
        return [1 - self._random.random() for _ in range(2 * tokens)]

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float], source: Source) -> int:
        """Takes these tokens up to the one that ends the row, and returns how many that is."""
        texts, eos_ids, before = self.settings.stop, source.eos_ids, len(self.tokens)
        reach = max((len(text.encode()) for text in texts), default=0)  # in tokens, at most

        def has_text(tail: list[int]) -> bool:
            written = source.decode(tail)
            return any(text in written for text in texts)

        # One call of the tokeniser clears most runs of tokens.
        suspect = texts and (len(tokens) == 1 or has_text([*self.tokens[-reach:], *tokens]))
        for token, logprob in zip(tokens, logprobs, strict=True):
            if not math.isfinite(logprob):
                raise DivergedError("the model's logits are not finite")
            self.tokens.append(token)
            self.logprobs.append(logprob)
            if token in eos_ids:
                self.stop = "eos"
            elif suspect and has_text(self.tokens[-reach:]):
                self.stop = "text"
            elif self.length == self.end:
                self.stop = "length"
            if self.stop:
                break
        return len(self.tokens) - before
