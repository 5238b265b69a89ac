"""Sampling for a model that cannot use the paged cache: each batch waits for its longest row."""

from collections.abc import Sequence

import torch

from rlkern.models.decoders import PlainDecoder
from rlkern.models.network import Network
from rlkern.models.padding import on_device
from rlkern.rollout.draw import draw
from rlkern.rollout.row import Row
from rlkern.rollout.sampler import Completion, Request, Sampling, Source


class Waves:
    def __init__(self, source: Source, network: Network) -> None:
        self.source, self.network = source, network

    def generate(self, requests: Sequence[Request], settings: Sampling) -> list[Completion]:
        rows = [Row(index, request, settings) for index, request in enumerate(requests)]
        decoder, going = PlainDecoder(self.network), rows
        logits = decoder.start([row.prompt for row in rows])
        while True:
            uniforms = on_device([row.uniforms(1) for row in going], logits.device, torch.float64)
            tokens, probs = draw(logits, uniforms.T, settings)
            logprobs = probs.double().log().tolist()
            for row, token, logprob in zip(going, tokens.tolist(), logprobs, strict=True):
                row.extend([token], [logprob], self.source)
            kept = [index for index, row in enumerate(going) if not row.stop]
            if not (going := [going[index] for index in kept]):
                return [row.completion for row in rows]
            if any(row.length - 1 == decoder.rope_limit for row in going):
                logits = decoder.start([row.context for row in going])
            else:
                logits = decoder.step(kept, [row.newest for row in going])
