"""Checks, on a few tokens, that the fast ways of running a model give its own hidden states."""

import math

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from rlkern.models.decoders import PlainDecoder
from rlkern.models.lm_head import unsupported
from rlkern.models.network import Network
from rlkern.models.packed import CannotPackError

_SEQUENCES = [(1, 2, 3, 4, 3), (2, 4), (1, 2, 3, 4, 2)]
_FAILURES = (AttributeError, KeyError, TypeError, ValueError, RuntimeError, CannotPackError)


def _last_logits(network: Network) -> Tensor:
    hidden, paths = network.hidden(_SEQUENCES)
    return network.head.logits(hidden[[path[-1].item() for path in paths]])


def _close(found: Tensor, plain: Tensor, network: Network) -> bool:
    tolerance = 1e-3 if network.head.linear.weight.itemsize >= 4 else 5e-2
    found, plain = (logits - logits.mean(1, keepdim=True) for logits in (found, plain))
    return bool((found - plain).norm() <= tolerance * plain.norm())


@torch.no_grad()
def packing_limit(network: Network) -> float:
    """The longest sequence that can be packed; 0 if none. Raises if the model cannot be sampled."""
    model, head = network.model, network.head
    unpacked = Network(model, head, network.plain, 0)
    plain, decoder = _last_logits(unpacked), PlainDecoder(unpacked)
    try:
        decoder.start([sequence[:-1] for sequence in _SEQUENCES], [2] * 3)
        cached = decoder.step([0, 1, 2], [sequence[-1] for sequence in _SEQUENCES])
    except _FAILURES as error:
        raise unsupported(model, f"decoding with a cache failed ({error})") from error
    if not _close(cached, plain, network):
        raise unsupported(model, "padded decoding does not match its plain forward pass")

    layers = getattr(decoder.cache, "layers", [None])
    attention_only = all(type(own) in (DynamicLayer, DynamicSlidingWindowLayer) for own in layers)
    config = model.config.get_text_config()
    # Llama 4 scales queries by their place in the row, which shows only after thousands of tokens.
    by_place = getattr(config, "attn_temperature_tuning", False)
    if by_place or not (attention_only and model.is_backend_compatible()):
        return 0
    try:
        same = _close(_last_logits(Network(model, head, network.plain, math.inf)), plain, network)
    except _FAILURES:
        same = False
    finally:
        network.plain_body()
    # A few tokens do not show a window, and packed attention has none.
    windows = [getattr(own, "sliding_window", None) for own in (config, *layers)]
    return min(window or math.inf for window in windows) if same else 0
