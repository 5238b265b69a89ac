"""Replays the packed encoder as CUDA graphs, one for each bucket of token counts."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from rlkern.kernels.graphs import Graphs
from rlkern.nli.deberta import PackedDeberta
from rlkern.nli.packing import Capacity, Encoded, pack, unpack

_TOKENS_PER_SEQUENCE = 16  # a bucket has room for one sequence in this many tokens


def bucket(needed: Capacity) -> Capacity:
    """Four sizes an octave from 128 tokens, so that at most a fifth of a large bucket is idle."""
    tokens = max(needed.tokens, needed.sequences * _TOKENS_PER_SEQUENCE)
    step = max(128, 1 << max(0, (tokens - 1).bit_length() - 3))
    tokens += -tokens % step
    return Capacity(tokens, tokens // _TOKENS_PER_SEQUENCE)


class GraphedEncoder:
    def __init__(self, encoder: PackedDeberta) -> None:
        self.encoder, self.graphs = encoder, Graphs(encoder.device, may_wait=False)
        # Each bucket's input buffer, and the graph that reads it.
        self.captured: dict[Capacity, tuple[Tensor, Callable[[], Tensor]]] = {}

    # A buffer made in inference mode could not be written outside it.
    @torch.inference_mode()
    def __call__(self, batch: Sequence[Encoded]) -> Tensor:
        capacity = bucket(Capacity.of(batch))
        host = pack(batch, capacity).pin_memory()
        with torch.cuda.device(self.encoder.device):
            if capacity not in self.captured:
                buffer = host.to(self.encoder.device)
                logits = partial(self.encoder.logits, unpack(buffer, capacity, ()))
                self.captured[capacity] = buffer, self.graphs.capture(logits)
            buffer, replay = self.captured[capacity]
            buffer.copy_(host, non_blocking=True)
            return replay()[: len(batch)].clone()  # the next replay overwrites it
