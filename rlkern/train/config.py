"""The settings that every recipe has. Each field is also a command-line option and a YAML key."""

import math
from dataclasses import dataclass, field
from typing import Any

from rlkern.models.loading import DEFAULT_MODEL
from rlkern.options import InputError, check_choice, check_count, check_number, option

SCHEDULES = ("constant", "linear", "cosine")


@dataclass(frozen=True)
class SamplingConfig:
    """What training and `rlkern eval` share."""

    model: str = option(DEFAULT_MODEL, "a hub name or a folder")
    columns: str | None = option(None, "other column names, as in question=query,answer=gold")
    max_new_tokens: int = option(512, "the token budget of a completion, or of each turn")
    max_prompt_tokens: int = option(1024, "rows with a longer prompt are skipped and counted")
    temperature: float = option(1.0, "the sampling temperature")
    sample_batch_size: int = option(
        64, "rows sampled at a time; lower it to save memory", free=True
    )
    sampler: str | None = option(None, "module:function that makes another sampling engine")
    seed: int = option(0, "seeds the order of the data and the sampling")

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "max_prompt_tokens", "sample_batch_size"):
            check_count(name, getattr(self, name))
        check_number("temperature", self.temperature, at_least=0)
        check_count("seed", self.seed, at_least=0)


@dataclass(frozen=True)
class TrainConfig(SamplingConfig):
    data: str | None = option(None, "a data file or a hub name; without it, the example runs")
    eval_data: str | None = option(None, "held-out rows; without it, a tenth of the data")
    eval_size: int = option(200, "the most held-out rows to evaluate on")
    eval_temperature: float | None = option(None, "0 is greedy; without it, as in training")
    output_dir: str | None = option(
        None, "a new or empty folder; without it, one under runs/", free=True
    )
    max_steps: int | None = option(None, "optimiser steps; without it, as many as the epochs take")
    epochs: int = option(1, "passes over the data")
    prompts_per_step: int = option(8, "prompts or pairs in a step, over all processes")
    group_size: int = option(8, "completions sampled for each prompt")
    learning_rate: float = option(1e-6, "AdamW's learning rate", free=True)
    schedule: str = option("constant", f"of each stage's learning rate: {', '.join(SCHEDULES)}")
    warmup_steps: int = option(0, "steps of linear warm-up in each stage")
    weight_decay: float = option(0.0, "AdamW's weight decay, on matrices only")
    max_grad_norm: float = option(1.0, "gradients are clipped to this norm", free=True)
    lora_rank: int = option(0, "train LoRA adapters of this rank; 0 trains every weight")
    lora_alpha: float | None = option(None, "LoRA's alpha; without it, twice the rank")
    micro_batch_tokens: int | None = option(
        None, "tokens in a forward pass; without it, by the device's memory", free=True
    )
    gradient_checkpointing: bool = option(False, "recompute layers to save memory", free=True)
    fsdp: bool = option(False, "shard weights and optimiser over the processes", free=True)
    liger: bool = option(False, "use Liger's layer kernels on a GPU", free=True)
    checkpoint_minutes: float = option(10.0, "the time between checkpoints", free=True)
    checkpoint_steps: int | None = option(None, "also checkpoint every so many steps", free=True)
    report_to: str | None = option(None, "accelerate trackers, as in tensorboard,wandb", free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("eval_size", "epochs", "prompts_per_step"):
            check_count(name, getattr(self, name))
        for name in ("temperature", "learning_rate", "max_grad_norm", "checkpoint_minutes"):
            check_number(name, getattr(self, name), above=0)
        for name in ("warmup_steps", "lora_rank"):
            check_count(name, getattr(self, name), at_least=0)
        for name in ("max_steps", "micro_batch_tokens", "checkpoint_steps"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_count("group_size", self.group_size, at_least=2)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_number("weight_decay", self.weight_decay, at_least=0)
        if self.eval_temperature is not None:
            check_number("eval_temperature", self.eval_temperature, at_least=0)
        if self.lora_alpha is not None:
            check_number("lora_alpha", self.lora_alpha, above=0)
            if not self.lora_rank:
                raise InputError("lora_alpha has no effect without lora_rank")

    def rate_factor(self, done: int, steps: int) -> float:
        """What multiplies the learning rate once `done` of a stage's `steps` are done."""
        if done < self.warmup_steps:
            return (done + 1) / (self.warmup_steps + 1)
        part = (done - self.warmup_steps) / (steps - self.warmup_steps)
        return {"linear": 1 - part, "cosine": (1 + math.cos(math.pi * part)) / 2}.get(
            self.schedule, 1
        )


def changed_default(name: str, default: Any, config: type = TrainConfig) -> Any:
    """A field of `config` with a recipe's own default."""
    return field(default=default, metadata=config.__dataclass_fields__[name].metadata)  # type: ignore[attr-defined]
