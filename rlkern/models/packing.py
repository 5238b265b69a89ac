"""Sequences end to end with no padding, and the mixers that keep them apart."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkern.head.checks import is_sharded
from rlkern.kernels.packed_attention import Layout, Scoring, packed_attention
from rlkern.kernels.tensors import score_dtype
from rlkern.models.mixers import Attention, Block, Layer, Recurrence
from rlkern.models.padding import on_device, pad
from rlkern.models.prefixes import Prefixes, Segment, Tokens

_SIMILAR = 0.75  # a recurrence runs paths in one batch down to this share of the longest


def take(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`. Sequences that share a row add their gradients here, so that is in fp32."""
    if is_sharded(rows):  # a tensor-parallel head's input, which every rank has whole
        whole: Any = rows
        return type(whole).from_local(take(whole.to_local(), index), whole.device_mesh)
    wide = rows.to(score_dtype(rows.dtype)) if rows.requires_grad else rows
    picked = wide.index_select(0, index.flatten().to(rows.device))
    return picked.to(rows.dtype).unflatten(0, index.shape)


class PackedAttention:
    """Each segment's queries see the keys of its whole path."""

    def __init__(self, layout: Layout, scoring: Scoring) -> None:
        self.layout, self.scoring = layout, scoring

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        keys, starts, host_starts = self.layout
        layout = Layout(keys.to(q.device), starts.to(q.device), host_starts)  # for a device map
        return packed_attention(q, k, v, sinks, layout, self.scoring)


class PackedRecurrence:
    """Runs the block on whole paths, and keeps one output for each token.

    Paths of similar length make a batch. They are padded on the right, which no causal block sees.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        batches: list[list[np.ndarray]] = []
        places = np.full(sum(len(segment.tokens) for segment in segments), -1)
        end = 0  # of the outputs so far, with their padding
        for path in sorted((segment.path for segment in segments), key=len, reverse=True):
            if places[path[-1]] < 0:  # else a longer path holds it
                if not batches or len(path) < _SIMILAR * len(batches[-1][0]):
                    batches.append([])
                batches[-1].append(path)
                places[path] = end + np.arange(len(path))
                end += len(batches[-1][0])
        self.batches = [pad(paths, device)[0] for paths in batches]  # type: ignore[arg-type]
        self.places = on_device(places, device)

    def recur(self, module: Block, hidden: Tensor) -> Tensor:
        outputs = [module(take(hidden, paths)).flatten(0, 1) for paths in self.batches]
        return torch.cat(outputs).index_select(0, self.places.to(hidden.device))


def _spans(segment: Segment, layer: Attention) -> Iterator[tuple[int, np.ndarray]]:
    """The number of queries and the keys of each span. A new chunk starts a new span."""
    end = len(segment.path)
    start = end - len(segment.tokens)
    while start < end:
        stop = min(end, layer.first_key(start) + layer.chunk) if layer.chunk else end
        yield stop - start, segment.path[layer.first_key(start) : stop]
        start = stop


class Packing:
    """Segments end to end, as the one row of a forward pass.

    Their paths number the rows of what the mixers are given: this row's tokens, or a cache's slots.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments, self.device = segments, device
        self.ids = on_device(np.concatenate([tokens for tokens, _ in segments]), device)
        positions = [np.arange(len(path) - len(tokens), len(path)) for tokens, path in segments]
        self.positions = on_device(np.concatenate(positions), device)
        self._layouts: dict[tuple[int | None, int | None], Layout] = {}
        self._recurrence: PackedRecurrence | None = None

    def mixer(self, layer: Layer) -> Any:
        if isinstance(layer, Recurrence):
            self._recurrence = self._recurrence or PackedRecurrence(self.segments, self.device)
            return self._recurrence
        reach = layer.window, layer.chunk
        if reach not in self._layouts:
            spans = [span for segment in self.segments for span in _spans(segment, layer)]
            counts, paths = zip(*spans, strict=True)
            keys = on_device(np.concatenate(paths), self.device)
            self._layouts[reach] = Layout.of(keys, counts, [len(path) for path in paths])
        scoring = Scoring(layer.scale, layer.window or 0, layer.softcap or 0.0)
        return PackedAttention(self._layouts[reach], scoring)


def pack(
    sequences: Sequence[Tokens], device: torch.device, groups: Sequence[Hashable]
) -> tuple[Packing, list[np.ndarray]]:
    """A packing, and the row of each token of each sequence. Prefixes are shared within a group."""
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    segments: list[Segment] = []
    paths: dict[int, np.ndarray] = {}
    count = 0
    for indices in members.values():
        prefixes = Prefixes()
        paths |= {index: prefixes.add(sequences[index], count) for index in indices}
        segments += prefixes.segments
        count += prefixes.count
    return Packing(segments, device), [paths[index] for index in range(len(sequences))]
