"""Decoding with left padding and transformers' own cache, which serves any architecture."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlkern.models.forward import cache_keyword
from rlkern.models.network import Network
from rlkern.models.padding import on_device, pad
from rlkern.models.prefixes import Tokens
from rlkern.models.rope import rope_by_row, rope_limit


class PlainDecoder:
    """`start` with prompts, then `step` with the rows still going. Both return the next logits.

    Under LongRoPE, `start` again when a row passes `rope_limit`.
    """

    def __init__(self, network: Network) -> None:
        self.network, self.rope_limit = network, rope_limit(network.model)
        body: Any = type(network.model.base_model)
        self.cache_name = cache_keyword(body) or "past_key_values"

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        ids, mask = pad(list(distinct), self.network.device, left=True)
        self.cache: Any = None
        self.mask = mask[:, :0]
        logits = self._extend(ids, mask)
        return logits[self._select([distinct[prompt] for prompt in prompts])]

    def step(self, kept: list[int], tokens: list[int]) -> Tensor:
        """`kept` are the places, in the last call's batch, of the rows that get `tokens`."""
        if len(kept) < len(self.mask):
            self._select(kept)
        ids = on_device(tokens, self.network.device)[:, None]
        return self._extend(ids, torch.ones_like(ids).bool())

    def _select(self, rows: list[int]) -> Tensor:
        index = on_device(rows, self.network.device)
        self.cache.reorder_cache(index)
        self.mask = self.mask[index]
        return index

    def _extend(self, ids: Tensor, mask: Tensor) -> Tensor:
        self.mask = torch.cat([self.mask, mask], 1)
        # Positions count real tokens, or left padding would move them.
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        long = positions[:, -1:] >= self.rope_limit if self.rope_limit else None
        with rope_by_row(self.network.model, long):
            out = self.network.model.base_model(
                input_ids=ids,
                attention_mask=self.mask.long(),
                position_ids=positions,
                use_cache=True,
                **{self.cache_name: self.cache},
            )
        self.cache = getattr(out, self.cache_name)
        return self.network.head.logits(out.last_hidden_state[:, -1])
