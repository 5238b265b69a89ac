"""Decodes a batch a token at a time: `start` with prompts, then `step` with the rows still going.

Both return logits for each row's next token.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkern.kernels import attention
from rlkern.kernels.attention.reference import KeyValues, Rows, Scoring
from rlkern.kernels.graphs import Graphs
from rlkern.models.lm_head import unsupported
from rlkern.models.mixers import Attention
from rlkern.models.network import Network
from rlkern.models.packing import Packing
from rlkern.models.padding import on_device, pad
from rlkern.models.prefixes import Prefixes, Segment, Tokens
from rlkern.models.probing import FAILURES, SEQUENCES, same_logits

_PREFILL_TOKENS = 8192
_SMALLEST_GRAPH = 64  # fewer rows than this take as long on a GPU


class PlainDecoder:
    """Left padding and transformers' own cache, for any architecture."""

    def __init__(self, network: Network) -> None:
        self.network = network
        # transformers renamed this argument within the versions that rlkern supports.
        renamed = "cache" in inspect.signature(network.model.base_model.forward).parameters
        self.cache_name = "cache" if renamed else "past_key_values"

    def start(self, prompts: Sequence[Tokens], budgets: Sequence[int]) -> Tensor:
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        ids, mask = pad(list(distinct), self.network.device, left=True)
        self.cache: Any = None
        self.mask, self.rows = mask[:, :0], list(range(len(prompts)))
        logits = self._extend(ids, mask)
        return logits[self._select([distinct[prompt] for prompt in prompts])]

    def step(self, rows: list[int], tokens: list[int]) -> Tensor:
        if len(rows) < len(self.rows):
            self._select(np.searchsorted(self.rows, rows))
        self.rows, ids = rows, on_device(tokens, self.network.device)[:, None]
        return self._extend(ids, torch.ones_like(ids).bool())

    def _select(self, rows: Any) -> Tensor:
        index = on_device(rows, self.network.device)
        self.cache.reorder_cache(index)
        self.mask = self.mask[index]
        return index

    def _extend(self, ids: Tensor, mask: Tensor) -> Tensor:
        self.mask = torch.cat([self.mask, mask], 1)
        # Positions count real tokens, or left padding would move them.
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        out = self.network.model.base_model(
            input_ids=ids,
            attention_mask=self.mask.long(),
            position_ids=positions,
            use_cache=True,
            **{self.cache_name: self.cache},
        )
        self.cache = getattr(out, self.cache_name)
        return self.network.head.logits(out.last_hidden_state[:, -1])


@torch.no_grad()
def check_decoding(network: Network) -> None:
    """Raises unless the model decodes with transformers' cache as it runs without one."""
    hidden, paths = network.hidden([(*sequence, 0) for sequence in SEQUENCES])
    expected = network.head.logits(hidden[[path[-1].item() for path in paths]])
    decoder, rows = PlainDecoder(network), list(range(len(SEQUENCES)))
    try:
        decoder.start([sequence[:-1] for sequence in SEQUENCES], [2] * len(rows))
        cached = decoder.step(rows, [sequence[-1] for sequence in SEQUENCES])
    except FAILURES as error:
        raise unsupported(network.model, f"decoding with a cache failed ({error})") from error
    if not same_logits(cached, expected, network.head.linear.weight.dtype):
        raise unsupported(network.model, "padded decoding does not match its plain forward pass")


class PagedDecoder:
    """A static cache in which prefixes are shared, within a batch and with the batch before.

    So a group has one prefill, and a conversation's next turn runs only its new tokens. Slot 0
    takes the writes of the rows that fill a CUDA graph.
    """

    def __init__(self, network: Network, graphs: Graphs) -> None:
        self.network, self.graphs = network, graphs
        self.pools: list[KeyValues] = []
        self.capacity = 0
        self.sequences: list[list[int]] = []  # the tokens of each row that are in the cache
        self.host_table = np.zeros((1, 0), np.int32)

    def start(self, prompts: Sequence[Tokens], budgets: Sequence[int]) -> Tensor:
        for packing in self._allot([prompt[:-1] for prompt in prompts], budgets):
            self._prefill(packing)
        self.table = on_device(self.host_table, self.network.device, torch.int32)
        self.sequences = [list(prompt[:-1]) for prompt in prompts]
        self.inputs = self.table.new_empty(4, 0)
        return self.step(list(range(len(prompts))), [prompt[-1] for prompt in prompts])

    def step(self, rows: list[int], tokens: list[int]) -> Tensor:
        size = len(rows)
        if self.graphs.enabled:
            size = min(len(self.sequences), max(_SMALLEST_GRAPH, 1 << (size - 1).bit_length()))
        inputs = np.zeros((4, size), np.int64)
        inputs[1] = len(self.sequences)  # the table's spare line
        inputs[:3, : len(rows)] = tokens, rows, [len(self.sequences[row]) for row in rows]
        inputs[3] = self.host_table[inputs[1], inputs[2]]
        for row, token in zip(rows, tokens, strict=True):
            self.sequences[row].append(token)
        if size == self.inputs.shape[1]:
            self.inputs.copy_(torch.from_numpy(inputs), non_blocking=True)
        else:
            self.inputs = on_device(inputs, self.network.device)
            self.replay = self.graphs.capture(self._logits)
        return self.replay()[: len(rows)]

    def serves(self, longest: int) -> bool:
        packed = self.network.packed
        return packed is not None and all(
            isinstance(layer, Attention)
            and not (layer.softcap or layer.sinks)
            and longest <= min(n or longest for n in (layer.window, layer.chunk, packed.rope_limit))
            for layer in packed.layers
        )

    def close(self) -> None:
        """Frees the cache at once: `replay` refers back to this object."""
        vars(self).clear()

    def _allot(self, prefixes: list[Tokens], budgets: Sequence[int]) -> list[list[Segment]]:
        """Fills the table, and returns the batches of segments that are not in the cache yet."""
        lines = zip(self.sequences, self.host_table, strict=False)
        before = Prefixes((tuple(own), line[: len(own)]) for own, line in lines)
        kept = [before.longest(prefix) for prefix in dict.fromkeys(prefixes)]
        now = Prefixes(
            (p[: len(path)], path) for p, path in zip(dict.fromkeys(prefixes), kept, strict=True)
        )
        # Numbers from `first` on stand for new tokens, until they are given free slots.
        first = self.capacity
        paths = [now.add(prefix, first) for prefix in prefixes]
        used = np.unique(np.concatenate([[0], *kept]))
        self._reserve(len(used) + now.count + sum(budgets))
        free = np.setdiff1d(np.arange(self.capacity), used, assume_unique=True)
        slots = np.concatenate([np.arange(first), free])
        ends = np.cumsum(budgets) + now.count
        width = max(len(path) + budget for path, budget in zip(paths, budgets, strict=True))
        self.host_table = np.zeros((len(paths) + 1, width), np.int32)
        for line, path, budget, end in zip(self.host_table, paths, budgets, ends, strict=False):
            line[: len(path) + budget] = np.concatenate([slots[path], free[end - budget : end]])
        batches: list[list[Segment]] = []
        room = 0
        for tokens, path in now.segments:
            if len(tokens) > room:
                batches.append([])
                room = _PREFILL_TOKENS
            batches[-1].append(Segment(tokens, slots[path]))
            room -= len(tokens)
        return batches

    def _reserve(self, slots: int) -> None:
        if slots > self.capacity:
            for layer, pool in enumerate(self.pools):
                more = pool.keys.new_empty(slots - self.capacity, *pool.keys.shape[1:])
                self.pools[layer] = KeyValues(*(torch.cat([own, more]) for own in pool))
            self.capacity = slots

    def _run(self, ids: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """`attend` gets q, k, v, the layer's pool and the layer."""

        def with_pool(index: int, q: Tensor, k: Tensor, v: Tensor, sinks: None) -> Tensor:
            if index == len(self.pools):
                shape = (self.capacity, *k.shape[1:])
                self.pools.append(KeyValues(k.new_empty(shape), k.new_empty(shape)))
            return attend(q, k, v, self.pools[index], packed.layers[index])

        packed: Any = self.network.packed
        mixers = [SimpleNamespace(attend=partial(with_pool, i)) for i in range(len(packed.layers))]
        return packed.hidden(ids, positions, mixers)

    def _prefill(self, segments: list[Segment]) -> None:
        packing = Packing(segments, self.network.device)
        own = np.concatenate([path[-len(tokens) :] for tokens, path in segments])
        slots = on_device(own, self.network.device)

        def attend(q: Tensor, k: Tensor, v: Tensor, pool: KeyValues, layer: Attention) -> Tensor:
            pool.write(slots, k, v)
            return packing.mixer(layer).attend(q, *pool, None)

        self._run(packing.ids, packing.positions, attend)

    def _logits(self) -> Tensor:
        rows = Rows(self.table, *self.inputs[1:3])
        weight = self.network.head.linear.weight
        kernel = attention.select("auto", weight.device, weight.dtype).attend
        hidden = self._run(
            self.inputs[0],
            rows.positions,
            lambda q, k, v, pool, layer: kernel(q, k, v, pool, rows, Scoring(layer.scale)),
        )
        return self.network.head.logits(hidden)
