"""The settings that every recipe has. Each field is also a command-line option."""

from dataclasses import dataclass
from typing import Any

from rlkern.models.loading import DEFAULT_MODEL
from rlkern.options import check_count, check_number, option


@dataclass(frozen=True)
class TrainConfig:
    model: str = option(DEFAULT_MODEL, "a hub name or a folder")
    data: str | None = option(None, "a JSONL, JSON, CSV or TSV file; without it, the example runs")
    eval_data: str | None = option(None, "held-out rows; without it, a tenth of the data")
    eval_size: int = option(200, "the most held-out rows to evaluate on")
    output_dir: str | None = option(None, "a new or empty folder; without it, one under runs/")
    max_steps: int | None = option(None, "optimiser steps; without it, as many as the epochs take")
    epochs: int = option(1, "passes over the data")
    prompts_per_step: int = option(8, "prompts or pairs in a step, over all processes")
    group_size: int = option(8, "completions sampled for each prompt")
    max_new_tokens: int = option(512, "the token budget of a completion")
    max_prompt_tokens: int = option(1024, "rows with a longer prompt are skipped and counted")
    temperature: float = option(1.0, "the sampling temperature")
    eval_temperature: float | None = option(None, "0 is greedy; without it, as in training")
    learning_rate: float = option(1e-6, "AdamW's learning rate")
    max_grad_norm: float = option(1.0, "gradients are clipped to this norm")
    micro_batch_tokens: int = option(
        2048, "padded tokens in a forward pass; lower it to save memory"
    )
    sample_batch_size: int = option(64, "rows sampled at a time; lower it to save memory")
    seed: int = option(0, "seeds the order of the data and the sampling")

    def __post_init__(self) -> None:
        counts = ["eval_size", "epochs", "prompts_per_step", "max_new_tokens", "max_prompt_tokens"]
        for name in (*counts, "micro_batch_tokens", "sample_batch_size"):
            check_count(name, getattr(self, name))
        for name in ("temperature", "learning_rate", "max_grad_norm"):
            check_number(name, getattr(self, name), above=0)
        check_count("group_size", self.group_size, at_least=2)
        check_count("seed", self.seed, at_least=0)
        if self.eval_temperature is not None:
            check_number("eval_temperature", self.eval_temperature, at_least=0)
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps)


def changed_default(name: str, default: Any) -> Any:
    """A field of `TrainConfig` with a recipe's own default."""
    return option(default, TrainConfig.__dataclass_fields__[name].metadata["help"])
