"""A causal LM that gives the hidden state before each token of a completion."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rlkern.models.lm_head import Head
from rlkern.models.packed import Packing, on_device, run_packed
from rlkern.models.padding import pad
from rlkern.models.prefixes import Prefixes, Tokens


class Scored(Protocol):
    @property
    def prompt(self) -> Tokens: ...
    @property
    def completion(self) -> Tokens: ...
    @property
    def actions(self) -> Sequence[bool]:
        """Which tokens of the completion are scored."""


class HeadInput(NamedTuple):
    """The first four arguments of rlkern's losses. A row holds only scored tokens, then padding."""

    hidden: Tensor
    weight: Tensor
    targets: Tensor
    mask: Tensor


class Network:
    def __init__(self, model: Any, head: Head, plain: str, packs_to: float) -> None:
        """`plain` is the model's own attention. Sequences of up to `packs_to` tokens are packed."""
        self.model, self.head, self.plain, self.packs_to = model, head, plain, packs_to

    @property
    def device(self) -> torch.device:
        return self.head.linear.weight.device

    def plain_body(self) -> Any:
        # The choice outlives the call, since gradient checkpointing runs the layers again.
        self.model.base_model.config._attn_implementation = self.plain
        return self.model.base_model

    def hidden(self, sequences: Sequence[Tokens]) -> tuple[Tensor, list[np.ndarray]]:
        """Hidden states as [N, H], and the row of each token of each sequence."""
        width = max(map(len, sequences))
        if width > self.packs_to:
            ids, mask = pad(sequences, self.device)
            out = self.plain_body()(input_ids=ids, attention_mask=mask.long(), use_cache=False)
            paths = [i * width + np.arange(len(own)) for i, own in enumerate(sequences)]
            return out.last_hidden_state.flatten(0, 1), paths
        prefixes = Prefixes()
        paths = [prefixes.add(sequence) for sequence in sequences]
        packing = Packing(prefixes.segments, self.device)
        return run_packed(
            self.model.base_model, packing.ids, packing.positions, packing.attend
        ), paths

    def head_input(self, rows: Sequence[Scored]) -> HeadInput:
        hidden, paths = self.hidden([(row.prompt + row.completion)[:-1] for row in rows])
        targets, mask = pad(
            [list(compress(row.completion, row.actions)) for row in rows], self.device
        )
        at = np.zeros(targets.shape, np.int64)
        for line, row, path in zip(at, rows, paths, strict=True):
            scored = path[len(row.prompt) - 1 :][np.array(row.actions)]
            line[: len(scored)] = scored
        # In fp32, because sequences that share a token add their gradients here.
        wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        picked = wide.index_select(0, on_device(at.ravel(), self.device)).to(hidden.dtype)
        return HeadInput(picked.view(*at.shape, -1), self.head.linear.weight, targets, mask)
