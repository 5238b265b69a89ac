"""What a layer does across tokens: attention or a recurrence.

Everything else in a model treats each token alone, wherever it stands. So a pass over packed
sequences, a prefill and a decoding step differ only in the mixers that they give the layers.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

IMPLEMENTATION = "rlkern_packed"  # of attention, in transformers' registry
MIXERS = "rlkern_mixers"  # the keyword: each module's mixer, or inside one layer just its own
OFFSETS = "rlkern_offsets"  # each token's position less its place in the row


@dataclass(frozen=True)
class Attention:
    """A causal softmax over earlier tokens, as one layer of a model configures it."""

    heads: int
    key_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    chunk: int | None = None  # a query sees only keys in its own chunk of this many positions
    softcap: float | None = None
    sinks: bool = False
    source: int | None = None  # the earlier layer whose keys and values this one reads

    def first_key(self, position: Any) -> Any:
        """The first position that a query sees. `position` is an int, an array or a tensor."""
        if self.chunk:
            return position - position % self.chunk
        return (
            (position - self.window + 1) * (position >= self.window)
            if self.window
            else 0 * position
        )


@dataclass(frozen=True)
class Recurrence:
    """A recurrent or convolutional block, which the model's own module computes."""

    cache_index: int  # its place in a transformers cache


class Block(Protocol):
    def __call__(self, hidden: Tensor, cache: Any = None, mask: Tensor | None = None) -> Tensor:
        """The module of a `Recurrence`, on [B, L, H], with a transformers cache and a mask."""


class AttentionMixer(Protocol):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        """q is [N, heads, D] and k and v are [N, key heads, D], in the dtype of the matmuls."""


class RecurrentMixer(Protocol):
    def recur(self, module: Block, hidden: Tensor) -> Tensor:
        """The block's output for each of N tokens, [N, H]."""


Layer = Attention | Recurrence
Mixer = AttentionMixer | RecurrentMixer  # serves one layer, and holds its cache if there is one
