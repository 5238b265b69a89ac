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
    "Gemma3-1B": ("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 256),
    "gpt-oss, 8 layers": ("gpt_oss", 201088, 2880, 2880, 8, 64, 8, 64),
    "Qwen3.5-0.8B": ("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 256),
    # The same kinds of layer, in sizes for a CPU.
    "small Gemma 3": ("gemma3_text", 49152, 384, 1536, 6, 4, 1, 128),
    "small gpt-oss": ("gpt_oss", 49152, 384, 384, 6, 12, 2, 64),
    "small Qwen3.5": ("qwen3_5_text", 49152, 384, 1344, 8, 4, 1, 128),
    "one layer": ("llama", 1024, 256, 512, 1, 4, 2, 64),
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "Gemma3-1B": {"sliding_window": 512},
    "gpt-oss, 8 layers": {"num_local_experts": 32},
    "Qwen3.5-0.8B": {"linear_num_value_heads": 16},
    "small Gemma 3": {"sliding_window": 64},
    "small gpt-oss": {"sliding_window": 64, "num_local_experts": 8},
    "small Qwen3.5": {"linear_num_key_heads": 6, "linear_num_value_heads": 6},
}
_UNTIED = ("Qwen2.5-7B", "Qwen3-8B")


def random_model(shape: str, device: torch.device, dtype: torch.dtype, **changes: Any) -> Any:
    kind, *sizes = SHAPES[shape]
    options = dict(zip(_SIZES + _HEADS, sizes, strict=True)) | _SETTINGS.get(shape, {})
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
