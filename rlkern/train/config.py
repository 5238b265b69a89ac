"""The settings of a run and of its stages. Each field is also an option and a YAML key."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, get_origin

from rlkern.models.loading import DEFAULT_MODEL
from rlkern.options import (
    BACKENDS,
    SAVE_DTYPES,
    InputError,
    check_choice,
    check_count,
    check_number,
    option,
)

SCHEDULES = ("constant", "linear", "cosine")


def picked(settings: Mapping[str, Any], config: type) -> dict[str, Any]:
    """Those of `settings` that the dataclass `config` has."""
    return {entry.name: settings[entry.name] for entry in fields(config) if entry.name in settings}


def changed_default(config: type, name: str, default: Any) -> Any:
    """A field of `config` with a recipe's own default."""
    return field(default=default, metadata=config.__dataclass_fields__[name].metadata)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Settings:
    """Takes a path as text, and a list or a single value where a field holds a tuple."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            if isinstance(value, os.PathLike):
                object.__setattr__(self, entry.name, os.fspath(value))
            elif get_origin(entry.type) is tuple:
                values = value if isinstance(value, list | tuple) else [value] * (value is not None)
                object.__setattr__(self, entry.name, tuple(values))

    def check_counts(self, names: Collection[str], at_least: int = 1) -> None:
        """Of those that are set."""
        for name in names:
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), at_least=at_least)


@dataclass(frozen=True)
class ModelConfig(Settings):
    """The model, and how it is sampled. `rlkern eval` has these too."""

    model: str = option(DEFAULT_MODEL, "a hub name or a folder", free=True)
    system_prompt: str | None = option(None, "the system turn of each prompt that has none")
    chat_template_kwargs: dict[str, Any] | None = option(
        None, 'JSON for the chat template, as in {"enable_thinking": false}'
    )
    sampler: str | None = option(None, "vllm, or module:function that makes another engine")
    sample_batch_size: int | None = option(
        None, "the most rows sampled at a time; without it, by the device", free=True
    )
    seed: int = option(0, "seeds the order of the data and the sampling")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts(["sample_batch_size"])
        check_count("seed", self.seed, at_least=0)
        if not isinstance(self.chat_template_kwargs, dict | None):
            raise InputError('chat_template_kwargs must be like {"enable_thinking": false}')


@dataclass(frozen=True)
class RunConfig(ModelConfig):
    """What all stages of a run share."""

    output_dir: str | None = option(
        None, "a new or empty folder; without it, one under runs/", free=True
    )
    dry_run: bool = option(False, "check everything and show examples; train nothing", free=True)
    lora_rank: int = option(0, "train LoRA adapters of this rank; 0 trains every weight")
    lora_alpha: float | None = option(None, "LoRA's alpha; without it, twice the rank")
    lora_targets: tuple[str, ...] = option(
        (), "layers to adapt, as in q_proj v_proj; without it, every linear layer but the head"
    )
    micro_batch_tokens: int | None = option(
        None, "tokens in a forward pass; without it, by the device's memory", free=True
    )
    gradient_checkpointing: bool = option(False, "recompute layers to save memory", free=True)
    fsdp: bool = option(False, "shard weights and optimiser over the ranks", free=True)
    liger: bool = option(False, "use Liger's layer kernels on a GPU", free=True)
    compile: bool | None = option(
        None, "torch.compile the layers; without it, if the run is long enough", free=True
    )
    tune: bool = option(True, "on a GPU, choose the head's fastest kernels at the start", free=True)
    backend: str = option("auto", "the head's kernels", free=True)
    memory_budget: int | None = option(None, "bytes that the head's logits may take", free=True)
    eval_steps: int | None = option(None, "also evaluate every so many steps", free=True)
    save_steps: int | None = option(None, "keep the model of every so many steps", free=True)
    save_dtype: str = option(
        "float32",
        "of saved models: float32, bfloat16, float16, or auto for the original's",
        free=True,
    )
    checkpoint_minutes: float = option(10.0, "the time between checkpoints", free=True)
    checkpoint_steps: int | None = option(None, "also checkpoint every so many steps", free=True)
    report_to: str | None = option(None, "accelerate trackers, as in tensorboard,wandb", free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts(["micro_batch_tokens", "memory_budget"])
        self.check_counts(["checkpoint_steps", "eval_steps", "save_steps"])
        check_number("checkpoint_minutes", self.checkpoint_minutes, above=0)
        check_choice("save_dtype", self.save_dtype, SAVE_DTYPES)
        check_choice("backend", self.backend, ("auto", *BACKENDS))
        check_count("lora_rank", self.lora_rank, at_least=0)
        if self.lora_alpha is not None:
            check_number("lora_alpha", self.lora_alpha, above=0)
        for name in ("lora_alpha", "lora_targets"):
            if getattr(self, name) and not self.lora_rank:
                raise InputError(f"{name} has no effect without lora_rank")


@dataclass(frozen=True)
class PromptConfig(Settings):
    """How rows become prompts."""

    columns: str | None = option(None, "other column names, as in question=query,answer=gold")
    instruction: str | None = option(
        None, "follows each prompt; without it, a plain maths question asks for a boxed answer"
    )
    max_prompt_tokens: int = option(1024, "rows with a longer prompt are skipped and counted")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_prompt_tokens", self.max_prompt_tokens)


@dataclass(frozen=True)
class SamplingConfig(Settings):
    """How completions are drawn."""

    max_new_tokens: int = option(512, "the token budget of a completion, or of each turn")
    temperature: float = option(1.0, "the sampling temperature")
    top_p: float = option(1.0, "tokens are drawn from this nucleus")
    stop: tuple[str, ...] = option((), "texts that end a completion")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_new_tokens", self.max_new_tokens)
        check_number("temperature", self.temperature, at_least=0)
        check_number("top_p", self.top_p, above=0, at_most=1)
        if not all(text and isinstance(text, str) for text in self.stop):
            raise InputError(f"stop must hold texts that are not empty, not {self.stop}")


@dataclass(frozen=True)
class StageConfig(PromptConfig):
    """What every algorithm has: its data, its length and its optimiser."""

    # A resumed run compares the rows themselves, so their files may move.
    data: str | None = option(None, "a data file, a folder or a hub name", free=True)
    eval_data: str | None = option(
        None, "held-out rows; without it, a tenth of the data", free=True
    )
    eval_size: int = option(200, "the most held-out rows to evaluate on")
    max_steps: int | None = option(
        None, "optimiser steps; without it, as many as the epochs take", free=True
    )
    epochs: int = option(1, "passes over the data", free=True)
    prompts_per_step: int = option(8, "prompts or pairs in a step, over all ranks")
    learning_rate: float = option(1e-6, "AdamW's learning rate", free=True)
    schedule: str = option("constant", f"of each stage's learning rate: {', '.join(SCHEDULES)}")
    warmup_steps: int = option(0, "steps of linear warm-up in each stage")
    weight_decay: float = option(0.0, "AdamW's weight decay, on matrices only")
    max_grad_norm: float = option(1.0, "gradients are clipped to this norm", free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts(["eval_size", "epochs", "prompts_per_step", "max_steps"])
        for name in ("learning_rate", "max_grad_norm"):
            check_number(name, getattr(self, name), above=0)
        check_count("warmup_steps", self.warmup_steps, at_least=0)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_number("weight_decay", self.weight_decay, at_least=0)

    def epoch_steps(self, items: int) -> int:
        return -(-items * self.epochs // self.prompts_per_step)

    def rate(self, done: int, steps: int) -> float:
        """The learning rate once `done` of a stage's `steps` are done."""
        if done < self.warmup_steps:
            return self.learning_rate * ((done + 1) / (self.warmup_steps + 1))
        part = (done - self.warmup_steps) / (steps - self.warmup_steps)
        factors = {"constant": 1, "linear": 1 - part, "cosine": (1 + math.cos(math.pi * part)) / 2}
        return self.learning_rate * factors[self.schedule]


@dataclass(frozen=True)
class GroupConfig(SamplingConfig):
    """For a stage that trains on several samples of each prompt."""

    group_size: int = option(8, "completions sampled for each prompt")
    eval_temperature: float | None = option(None, "0 is greedy; without it, as in training")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("temperature", self.temperature, above=0)
        check_count("group_size", self.group_size, at_least=2)
        if self.eval_temperature is not None:
            check_number("eval_temperature", self.eval_temperature, at_least=0)

    @property
    def held_out_temperature(self) -> float:
        return self.temperature if self.eval_temperature is None else self.eval_temperature
