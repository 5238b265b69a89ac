"""The built-in sampling engine.

It does not use `generate`, so a model's own generation config cannot change the settings.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from random import Random

import torch
from torch import nn

from rlkern.kernels import attention
from rlkern.kernels.graphs import Graphs
from rlkern.models.decoders import PagedDecoder, PlainDecoder
from rlkern.models.policy import Policy, bind
from rlkern.options import DivergedError
from rlkern.rollout.draw import draw
from rlkern.rollout.sampler import Completion, Request, Sampling, decode


class Engine:
    """Samples from a replica of the policy. Between rollouts it holds no weights and no cache."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.replica, self.graphs = policy, policy.replica(), Graphs(policy.device)
        self.paged: PagedDecoder | None = None
        linear = attention.select("auto", policy.device, policy.dtype).linear
        for module in self.replica.model.modules():
            if type(module) is nn.Linear:
                module.forward = partial(lambda own, x: linear(x, own.weight, own.bias), module)  # type: ignore[method-assign]

    @contextmanager
    def loaded(self) -> Iterator[None]:
        bind(self.replica.model, dict(self.policy.weights()))
        self.paged = PagedDecoder(self.replica, self.graphs)
        try:
            yield
        finally:
            self.paged.close()
            self.paged = None
            bind(self.replica.model, None)

    def generate(self, requests: Sequence[Request], settings: Sampling) -> list[Completion]:
        assert self.paged, "generate is called inside `loaded`"
        longest = max(len(request.prompt) + request.max_tokens for request in requests)
        decoder = self.paged if self.paged.serves(longest) else PlainDecoder(self.replica)
        sources = [Random(request.seed) for request in requests]
        tokens: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]
        stops: dict[int, str] = {}
        rows = list(range(len(requests)))
        with torch.inference_mode(), self.policy.autocast():
            logits = decoder.start([r.prompt for r in requests], [r.max_tokens for r in requests])
            while True:
                drawn = draw(
                    logits, settings.temperature, settings.top_p, [sources[r] for r in rows]
                )
                for row, token, logprob in zip(rows, *drawn, strict=True):
                    if not math.isfinite(logprob):
                        raise DivergedError("the model's logits are not finite")
                    tokens[row].append(token)
                    logprobs[row].append(logprob)
                    if stop := self._stop(tokens[row], requests[row].max_tokens, settings.stop):
                        stops[row] = stop
                if not (rows := [row for row in rows if row not in stops]):
                    break
                logits = decoder.step(rows, [tokens[row][-1] for row in rows])
        return [
            Completion(tuple(tokens[i]), tuple(logprobs[i]), stops[i]) for i in range(len(tokens))
        ]

    def _stop(self, tokens: list[int], budget: int, texts: tuple[str, ...]) -> str | None:
        if tokens[-1] in self.policy.eos_ids:
            return "eos"
        if texts:
            tail = decode(self.policy, tokens[-max(len(text.encode()) for text in texts) :])
            if any(text in tail for text in texts):
                return "text"
        return "length" if len(tokens) >= budget else None
