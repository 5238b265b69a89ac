"""A causal LM that gives the hidden state before each token of a completion."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import compress
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rlkern.kernels import packed_attention
from rlkern.models.batching import CPU_TOKENS, Unit, packed_batches, padded_batches
from rlkern.models.forward import PackedModel
from rlkern.models.layers import checkpointed
from rlkern.models.lm_head import Head
from rlkern.models.mixers import Attention
from rlkern.models.packing import take
from rlkern.models.padding import on_device, pad
from rlkern.models.prefixes import Tokens
from rlkern.models.rope import rope_by_row, rope_limit

_NO_GRAD_GAIN = 4  # in tokens a pass, since no layer keeps its activations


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
    """A model and its head: the policy, its reference or a sampler's replica.

    It runs packed if `packed` is set, and otherwise on padded rows through the model's own
    attention. A pass that is over the token budget recomputes its layers in backward.
    """

    def __init__(self, model: Any, head: Head) -> None:
        self.model, self.head = model, head
        self.dtype = torch.float32  # of the matmuls
        self.packed: PackedModel | None = None
        self.why_plain = "it has not been probed"
        self.why_eager = "no long run is planned"
        self.checkpointing = False  # of every pass
        self.default_budget = CPU_TOKENS
        self._budget: int | None = None  # that the last micro-batches were cut to

    @property
    def device(self) -> torch.device:
        return self.head.linear.weight.device

    @property
    def path(self) -> str:
        """How a forward pass runs, and why, in one line."""
        if not self.packed:
            return f"plain, with padding, because {self.why_plain}"
        kernels = {
            packed_attention.select(
                self.device,
                self.dtype,
                (layer.heads, layer.key_heads, layer.head_dim),
                bool(layer.window),
                bool(layer.softcap),
            ).name
            for layer in self.packed.layers
            if isinstance(layer, Attention)
        }
        attention = " and ".join(sorted(kernels)) or "no attention"
        failure = self.packed.compiler and self.packed.compiler.failure
        layers = f"not compiled, because {failure or self.why_eager}"
        return f"packed, with {attention}; {'compiled' if self.packed.compiled else layers}"

    def like(self, model: Any, head: Head) -> "Network":
        """A network for a copy of this one's model, which runs in the same way."""
        copy = Network(model, head)
        if self.packed:
            copy.packed = PackedModel(model, self.packed.plan)
            copy.packed.use(self.packed.compiler)
        copy.dtype, copy.why_plain = self.dtype, self.why_plain
        copy.why_eager, copy.default_budget = self.why_eager, self.default_budget
        return copy

    def micro_batches(self, units: Sequence[Unit], budget: int | None) -> Iterator[list[int]]:
        """The indices of the units in each micro-batch. A unit's sequences stay together.

        `budget` is in tokens a pass with gradients, and None is the device's default.
        """
        self._budget = budget
        tokens = (budget or self.default_budget) * (1 if torch.is_grad_enabled() else _NO_GRAD_GAIN)
        if self.packed:
            return packed_batches(units, tokens, self.packed.layers)
        return padded_batches(units, tokens)

    def hidden(self, sequences: Sequence[Tokens]) -> tuple[Tensor, list[np.ndarray]]:
        """The hidden states that predict a token, as [N, H], and each sequence's rows in them."""
        lengths, inputs = list(map(len, sequences)), [sequence[:-1] for sequence in sequences]
        if self.packed:
            arguments, paths = self.packed.pack(inputs, lengths, self.device)
            return self.packed.hidden(*arguments, self._recomputes(len(arguments[0]))), paths
        ids, mask = pad(inputs, self.device)
        limit = rope_limit(self.model)
        long = on_device(lengths, self.device)[:, None] > limit if limit else None
        layers = checkpointed(self.model) if self._recomputes(ids.numel()) else nullcontext()
        with rope_by_row(self.model, long), layers:
            out = self.model.base_model(input_ids=ids, attention_mask=mask.long(), use_cache=False)
        paths = [row * ids.shape[1] + np.arange(len(tokens)) for row, tokens in enumerate(inputs)]
        return out.last_hidden_state.flatten(0, 1), paths

    def _recomputes(self, tokens: int) -> bool:
        wanted = self.checkpointing or tokens > (self._budget or self.default_budget)
        return wanted and torch.is_grad_enabled()

    def head_input(self, rows: Sequence[Scored]) -> HeadInput:
        hidden, paths = self.hidden([row.prompt + row.completion for row in rows])
        targets, mask = pad(
            [list(compress(row.completion, row.actions)) for row in rows], self.device
        )
        places = np.zeros(targets.shape, np.int64)
        for line, row, path in zip(places, rows, paths, strict=True):
            scored = path[len(row.prompt) - 1 :][np.array(row.actions)]
            line[: len(scored)] = scored
        picked = take(hidden, on_device(places, self.device))
        return HeadInput(picked, self.head.linear.weight, targets, mask)
