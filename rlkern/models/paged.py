"""Prefill and decoding for a packed model, over a cache of one-token slots.

Each running row has a line: its slots in the table, and its state in each recurrent layer. Line 0
and slot 0 take the writes of the rows that only fill a CUDA graph. Whoever owns the decoder decides
which slots and lines are whose.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from transformers import DynamicCache

from rlkern.kernels.attention.reference import Attend, KeyValues, Rows, Scoring
from rlkern.kernels.tensors import autocast_dtype, large_empty
from rlkern.models.mixers import Attention, Block, Recurrence
from rlkern.models.network import Network
from rlkern.models.packing import Packing
from rlkern.models.padding import on_device
from rlkern.models.prefixes import Segment

_PREFILL_TOKENS = 8192
_PREFILL_KEYS = 16 * _PREFILL_TOKENS  # attention gathers the whole path of each segment

State = dict[int, list[Tensor]]  # one row's, by recurrent layer. It is empty before any token


class Prefill(NamedTuple):
    segment: Segment  # its path is in slots
    state: State  # before the segment. A prefill that comes earlier may yet fill it
    result: State  # gets the state after the segment
    long: bool = False  # whether LongRoPE treats the row as a long one


class _Pass:
    """What the layers need to know of the pass that is running: a prefill, or a step."""

    prefills: list[Prefill]
    packing: Packing
    slots: Tensor  # of a prefill's tokens
    rows: Rows | None = None  # in a step


def _grown(tensor: Tensor, length: int) -> Tensor:
    if length <= len(tensor):
        return tensor
    larger = large_empty(tensor, (length, *tensor.shape[1:]), tensor.dtype)
    larger[: len(tensor)] = tensor
    return larger


class _CachedAttention:
    """An attention layer's mixer. Layers that share their keys and values share a pool."""

    def __init__(self, layer: Attention, pool: KeyValues, kernel: Attend, now: _Pass) -> None:
        self.layer, self.pool, self.kernel, self.now = layer, pool, kernel, now
        self.scoring = layer.scale, layer.window or 0, layer.chunk or 0, layer.softcap or 0.0

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if self.now.rows:
            return self.kernel(q, k, v, self.pool, self.now.rows, Scoring(*self.scoring, sinks))
        self.pool.write(self.now.slots, k, v)
        return self.now.packing.mixer(self.layer).attend(q, *self.pool, sinks)


def _is_state(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 1


class _CachedRecurrence:
    """A recurrent layer's mixer. It lends the model's block a transformers cache for each call."""

    def __init__(self, layer: Recurrence, cache: Any, now: _Pass) -> None:
        self.index, self.cache, self.now = layer.cache_index, cache, now
        self.fresh = cache.layers[self.index]
        self.started: Any = None  # a cache layer that has seen tokens, with the flags that say so
        self.lines: list[Tensor] = []  # each part of the state, for every line

    def recur(self, module: Block, hidden: Tensor) -> Tensor:
        if rows := self.now.rows:
            state = [part.index_select(0, rows.lines) for part in self.lines]
            out, state = self._run(module, hidden[:, None], state)
            for part, new in zip(self.lines, state, strict=True):
                part.index_copy_(0, rows.lines, new.to(part.dtype))
            return out[:, 0]
        outs, sizes = [], [len(prefill.segment.tokens) for prefill in self.now.prefills]
        for prefill, tokens in zip(self.now.prefills, hidden.split(sizes), strict=True):
            state = [part.clone() for part in prefill.state.get(self.index, [])]
            out, prefill.result[self.index] = self._run(module, tokens[None], state)
            outs.append(out[0])
        return torch.cat(outs)

    def _run(
        self, module: Block, hidden: Tensor, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The block's output and its new state. It may overwrite `state`."""
        layer, parts = copy.copy(self.started if state else self.fresh), iter(state)
        vars(layer).update(tree_map(lambda x: next(parts) if _is_state(x) else x, vars(layer)))
        self.cache.layers[self.index] = layer
        out = module(hidden, self.cache)
        if self.started is None:
            self.started = layer
        self.cache.layers[self.index] = self.started
        return out, list(filter(_is_state, tree_leaves(vars(layer))))


def _batches(prefills: Sequence[Prefill]) -> Iterator[list[Prefill]]:
    """In order, and of bounded size. A long segment is cut into pieces."""
    batch: list[Prefill] = []
    tokens = keys = 0
    for (new, path), state, result, long in prefills:
        for start in range(0, len(new), _PREFILL_TOKENS):
            piece = new[start : start + _PREFILL_TOKENS]
            reach = len(path) - len(new) + start + len(piece)
            if batch and (tokens + len(piece) > _PREFILL_TOKENS or keys + reach > _PREFILL_KEYS):
                yield batch
                batch, tokens, keys = [], 0, 0
            before = result if start else state
            batch.append(Prefill(Segment(piece, path[:reach]), before, result, long))
            tokens, keys = tokens + len(piece), keys + reach
    if batch:
        yield batch


class PagedDecoder:
    """A packed model with its cache, which starts empty and grows by `reserve`."""

    def __init__(self, network: Network, kernel: Attend) -> None:
        assert network.packed
        self.network, self.packed, self.device = network, network.packed, network.device
        self.table = torch.zeros(1, 1, dtype=torch.int32, device=self.device)
        self._now, self._mixers = _Pass(), list[Any]()
        self._attention: list[_CachedAttention] = []
        self._recurrent: list[_CachedRecurrence] = []
        weight, cache = network.head.linear.weight, None
        for layer in self.packed.layers:
            if isinstance(layer, Attention):
                shape = (2, 1, layer.key_heads, layer.head_dim)
                pool = KeyValues(*weight.new_zeros(shape, dtype=autocast_dtype(weight)))
                self._attention.append(_CachedAttention(layer, pool, kernel, self._now))
                self._mixers.append(self._attention[-1])
            else:
                if cache is None:
                    cache = DynamicCache(config=network.model.config.get_text_config())
                self._recurrent.append(_CachedRecurrence(layer, cache, self._now))
                self._mixers.append(self._recurrent[-1])
        if self._recurrent:  # only a pass shows the shapes of their state
            state: State = {}
            self.prefill([Prefill(Segment((0, 0), np.zeros(2, np.int32)), {}, state)])
            for mixer in self._recurrent:
                mixer.lines = state[mixer.index]
        pools = [mixer.pool for mixer in self._attention if mixer.layer.source is None]
        self.slot_bytes = sum(2 * pool.keys.nbytes for pool in pools)
        self.state_bytes = sum(part.nbytes for mixer in self._recurrent for part in mixer.lines)

    def reserve(self, slots: int, lines: int, width: int) -> None:
        """Makes room, and keeps what is cached. Tensors move, so graphs must be captured again."""
        for attention in self._attention:
            if (source := attention.layer.source) is None:
                attention.pool = KeyValues(*(_grown(half, slots) for half in attention.pool))
            else:
                attention.pool = self._mixers[source].pool
        for recurrence in self._recurrent:
            recurrence.lines = [_grown(part, lines) for part in recurrence.lines]
        more = (0, width - self.table.shape[1], 0, lines - len(self.table))
        self.table = torch.nn.functional.pad(self.table, more)

    def close(self) -> None:
        """Frees the cache."""
        for mixer in self._mixers:
            vars(mixer).clear()

    def assign(self, runs: Sequence[tuple[int, int, np.ndarray]]) -> None:
        """Writes the table. Each run is a line, a position, and the slots from there on."""
        if runs:
            width = self.table.shape[1]
            places = [line * width + start + np.arange(len(slots)) for line, start, slots in runs]
            slots = on_device(np.concatenate([run[2] for run in runs]), self.device, torch.int32)
            self.table.view(-1).index_copy_(
                0, on_device(np.concatenate(places), self.device), slots
            )

    def load_state(self, line: int, state: State) -> None:
        for mixer in self._recurrent:
            for index, part in enumerate(mixer.lines):
                part[line] = state[mixer.index][index][0] if state else 0

    def copy_state(self, line: int) -> State:
        return {
            mixer.index: [part[line : line + 1].clone() for part in mixer.lines]
            for mixer in self._recurrent
        }

    def prefill(self, prefills: Sequence[Prefill]) -> None:
        now = self._now
        for batch in _batches(prefills):
            segments = [prefill.segment for prefill in batch]
            slots = np.concatenate([path[-len(tokens) :] for tokens, path in segments])
            now.rows, now.prefills, now.packing = None, batch, Packing(segments, self.device)
            now.slots, long = on_device(slots, self.device), None
            if any(flags := [prefill.long for prefill in batch]):
                sizes = [len(segment.tokens) for segment in segments]
                long = on_device(np.repeat(flags, sizes), self.device, torch.bool)
            self.packed.hidden(now.packing.ids, now.packing.positions, self._mixers, long)

    def step(self, tokens: Tensor, lines: Tensor, positions: Tensor) -> Tensor:
        """Runs one token for each row, and returns the logits of its next. It can be captured."""
        self._now.rows, limit = Rows(self.table, lines, positions), self.packed.rope_limit
        long = positions >= limit if limit else None
        return self.network.head.logits(self.packed.hidden(tokens, positions, self._mixers, long))
