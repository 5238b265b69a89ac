"""Whether each file in configs/ fits 80 GB H100s, by arithmetic: `python -m benchmarks.memory`.

Models are built on meta tensors. The budgets are the trainer's and the sampler's own; nothing runs.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import yaml

from benchmarks.shapes import random_model
from rlkern.models import lora
from rlkern.models.batching import default_budget
from rlkern.models.tuning import Tuning
from rlkern.rollout.local import GPU_SHARE

MEMORY = 78 << 30
PROMPT = 1024  # --max-prompt-tokens
# A config, its model, changes to it, and the most tokens that it adds to a prompt.
CASES = [
    ("t2t-grpo", "Qwen2.5-3B", {}, 4096),
    ("t2t-grpo", "Qwen3-4B", {}, 4096),
    ("t2t-grpo", "Qwen3-8B", {}, 4096),
    ("t2t-grpo", "Qwen3-4B", {"lora_rank": 16}, 16384),
    ("t2t-grpo", "Qwen3-4B", {}, 16384),
    ("search-r1", "Qwen2.5-3B", {}, 9 * 500),
    ("search-r1", "Qwen2.5-7B", {}, 9 * 500),
    ("hybrid-dpo", "Qwen3-8B", {}, 300),
    ("decomposer", "Qwen3-8B", {}, 8192),  # an allowance for its turns and what they fetch
]


def fit(model: Any, settings: dict[str, Any], gpus: int) -> SimpleNamespace:
    """On each of `gpus`, with --fsdp if there are several."""
    config, weights = model.config, list(model.parameters())
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    frozen = sum(weight.nbytes for weight in weights if not weight.requires_grad)
    # A replica's matmuls are in bf16, and a trained embedding stays in fp32.
    embedding = model.get_input_embeddings().weight
    replica = (
        2 * trained
        + embedding.requires_grad * (2 + 2 * config.tie_word_embeddings) * embedding.numel()
    )
    reference = replica if settings.get("beta") else 0
    held = (12 * trained + frozen) // gpus + reference  # with AdamW's two moments
    slot = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return SimpleNamespace(
        cache_tokens=int(GPU_SHARE * (MEMORY - held - replica - (gpus > 1) * frozen)) // slot,
        training_gib=round((held + 4 * trained // gpus) / 2**30, 1),
        training_tokens=default_budget(model, MEMORY, checkpointing=True, shards=gpus),
    )


def fewest_gpus(name: str, shape: str, changes: dict[str, Any], added: int) -> dict[str, Any]:
    path = Path(__file__).parents[1] / "configs" / f"{name}.yaml"
    settings = yaml.safe_load(path.read_text()) | changes
    rank, longest = settings.get("lora_rank", 0), PROMPT + added
    model = random_model(shape, torch.device("meta"), torch.bfloat16 if rank else torch.float32)
    if rank:
        lora.add_lora(model, Tuning(rank), ())
    for gpus in (1, 2, 4, 8):
        found = fit(model, settings, gpus)
        # The budget takes half of what training leaves. The longest sequence may take 3/4.
        trains = (
            found.training_gib < 0.9 * MEMORY / 2**30 and 1.5 * found.training_tokens >= longest
        )
        if trains and found.cache_tokens >= longest:
            break
    case = {"config": name, "model": shape, **changes, "longest": longest}
    return case | {"gpus": gpus, **vars(found)}


if __name__ == "__main__":
    for case in CASES:
        print(json.dumps(fewest_gpus(*case)), flush=True)
