"""Random models with the shapes of published ones, and completion lengths with a long tail."""

from math import exp
from random import Random
from statistics import NormalDist
from typing import Any

import torch
import transformers

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
SHAPES = {
    "tiny": ("qwen3", 49152, 32, 32, 4, 2, 1, 16),
    "SmolLM2-135M": ("llama", 49152, 576, 1536, 30, 9, 3, 64),
    "Qwen3-0.6B": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128),
    "Qwen3-4B": ("qwen3", 151936, 2560, 9728, 36, 32, 8, 128),
    "Qwen2.5-3B": ("qwen2", 151936, 2048, 11008, 36, 16, 2, 128),
    "Qwen2.5-7B": ("qwen2", 152064, 3584, 18944, 28, 28, 4, 128),
    "Qwen3-8B": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 128),
}
_UNTIED = ("Qwen2.5-7B", "Qwen3-8B")


def random_model(shape: str, device: torch.device, dtype: torch.dtype, **changes: Any) -> Any:
    kind, *sizes = SHAPES[shape]
    options = dict(zip(_SIZES + _HEADS, sizes, strict=True))
    options |= {"eos_token_id": 0, "pad_token_id": 0, "bos_token_id": 0}
    options |= {"tie_word_embeddings": shape not in _UNTIED}
    config = transformers.AutoConfig.for_model(kind, **options | changes)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def long_tailed(count: int, cap: int, seed: int = 0) -> list[int]:
    """Quantiles of a log-normal with sigma 1 and a median of `cap / 8`, cut at `cap`, shuffled."""
    quantiles = (NormalDist().inv_cdf((row + 0.5) / count) for row in range(count))
    lengths = [max(1, min(cap, round(cap / 8 * exp(z)))) for z in quantiles]
    Random(seed).shuffle(lengths)
    return lengths
