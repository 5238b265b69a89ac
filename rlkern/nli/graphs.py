"""Replays the packed encoder as CUDA graphs, one for each bucket of token counts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkern.nli.deberta import PackedDeberta
from rlkern.nli.packing import Capacity, Encoded, pack, unpack

_TOKENS_PER_SEQUENCE = 16  # a bucket has room for one sequence in this many tokens


def bucket(needed: Capacity) -> Capacity:
    """Four sizes an octave from 128 tokens, so that at most a fifth of a large bucket is idle."""
    tokens = max(needed.tokens, needed.sequences * _TOKENS_PER_SEQUENCE)
    step = max(128, 1 << max(0, (tokens - 1).bit_length() - 3))
    tokens += -tokens % step
    return Capacity(tokens, tokens // _TOKENS_PER_SEQUENCE)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    buffer: Tensor
    logits: Tensor


class GraphedEncoder:
    def __init__(self, encoder: PackedDeberta) -> None:
        self.encoder = encoder
        self.graphs: dict[Capacity, _Graph] = {}
        # Graphs run one at a time and each result is copied at once, so they can share memory.
        self.pool = torch.cuda.graph_pool_handle()

    # A buffer made in inference mode could not be written outside it.
    @torch.inference_mode()
    def __call__(self, batch: Sequence[Encoded]) -> Tensor:
        capacity = bucket(Capacity.of(batch))
        host = pack(batch, capacity).pin_memory()
        with torch.cuda.device(self.encoder.device):
            if capacity not in self.graphs:
                self.graphs[capacity] = self._capture(host.to(self.encoder.device), capacity)
            graph, buffer, logits = self.graphs[capacity]
            buffer.copy_(host, non_blocking=True)
            graph.replay()
            return logits[: len(batch)].clone()

    def _capture(self, buffer: Tensor, capacity: Capacity) -> _Graph:
        packed, graph, stream = (
            unpack(buffer, capacity, ()),
            torch.cuda.CUDAGraph(),
            torch.cuda.Stream(),
        )
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.encoder.logits(packed)  # compiles the kernels, which a capture may not do
        with torch.cuda.graph(graph, self.pool, stream, capture_error_mode="thread_local"):
            logits = self.encoder.logits(packed)
        return _Graph(graph, buffer, logits)
