"""Times whole training steps on one workload: in TRL, stock or patched, and in rlkern's trainer."""

import gc
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState

import rlkern
from rlkern.cli.bench.measure import peak_bytes, synchronized
from rlkern.models.policy import compute_dtype
from rlkern.train.evaluate import Result

GROUP = 8
ROWS_PER_PROMPT = {"grpo": GROUP, "dpo": 2, "sft": 1}


@dataclass(frozen=True)
class Workload:
    """What every provider gets: the same weights, text, precision and size of micro-batch."""

    method: str
    model: Callable[[], Any]
    tokenizer: Callable[[], Any]
    data: list[dict[str, Any]]  # each has a prompt, a chosen reply and a rejected one
    rows: int  # completions in a step
    micro_rows: int  # in one of TRL's forward passes
    micro_tokens: int  # in one of rlkern's trainer's
    max_prompt_tokens: int
    max_completion_tokens: int  # for GRPO
    steps: int  # after one to warm up
    lora_rank: int = 0
    checkpointing: bool = False
    compile: bool | None = None

    @property
    def prompts(self) -> int:
        """In a step."""
        return self.rows // ROWS_PER_PROMPT[self.method]

    def columns(self) -> list[dict[str, Any]]:
        """The rows with just the columns that the method trains on."""
        if self.method == "sft":
            return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in self.data]
        return self.data if self.method == "dpo" else [{"prompt": x["prompt"]} for x in self.data]


def by_length(completions: list[Any], **_: Any) -> list[int]:
    """A reward that leaves almost no group without a gradient."""
    return [len(str(completion)) for completion in completions]


def _per_token(work: Workload, times: list[float], logs: list[dict[str, Any]]) -> dict[str, float]:
    """Providers draw other completions. `times` and `logs` are those of the timed steps."""
    if work.method != "grpo":
        return {}
    tokens = work.rows * sum(log["completions/mean_length"] for log in logs)
    return {"tokens": tokens, "seconds_per_token": sum(times) / tokens}


class _Unevaluated:
    """Held-out results are no part of a step."""

    reference_seconds = 0.0  # for all of the data

    def evaluate(self, examples: Any) -> list[Result]:
        return [Result({"rows": len(examples)}, {})]


class _GRPO(_Unevaluated, rlkern.GRPO):
    pass


class _SFT(_Unevaluated, rlkern.SFT):
    pass


class _DPO(_Unevaluated, rlkern.DPO):
    def prepare(self) -> None:
        first = self.examples[: self.config.prompts_per_step]
        self.policy_logprobs([example.trajectories for example in first], "warm-up")
        self.trainer.clock.lap()
        super().prepare()
        self.reference_seconds = sum(self.trainer.clock.lap().values())


def in_rlkern(work: Workload, device: torch.device, folder: str, **options: Any) -> dict[str, Any]:
    held_out = {"prompt": "w2w", "chosen": "w3w", "rejected": "w4w", "completion": "w3w"}
    rows = work.columns()
    trainer = rlkern.Trainer(
        work.model(),
        work.tokenizer(),
        output_dir=folder,
        lora_rank=work.lora_rank,
        max_steps=work.steps + 1,
        prompts_per_step=work.prompts,
        micro_batch_tokens=work.micro_tokens,
        max_prompt_tokens=work.max_prompt_tokens,
        gradient_checkpointing=work.checkpointing,
        compile=work.compile,
        eval_data=[{name: held_out[name] for name in rows[0]}],
        **options,
    )
    stage: Any
    if work.method == "grpo":
        stage = _GRPO(rows, by_length, max_new_tokens=work.max_completion_tokens)
    else:
        stage = (_DPO if work.method == "dpo" else _SFT)(rows)
    trainer.fit(stage)
    reference = stage.reference_seconds * work.prompts / len(rows)
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    first, *timed = map(json.loads, lines)
    phases = {
        name.removeprefix("time/"): median(row[name] for row in timed)
        for name in first
        if name.startswith("time/")
    }
    return {
        "seconds": median(row["step_time"] for row in timed) + reference,
        "first": first["step_time"],
        "phases": phases | {"reference": reference},
        "logprob_gap": timed[-1].get("sampling/sampling_logp_difference/mean"),
        **_per_token(work, [row["step_time"] for row in timed], timed),
    }


def in_trl(
    work: Workload, device: torch.device, folder: str, *, patched: bool = False, **options: Any
) -> dict[str, Any]:
    import peft
    import trl
    from datasets import Dataset

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            synchronized(lambda: None, device)
            ends.append(time.perf_counter())

    options |= {
        "output_dir": folder,
        "max_steps": work.steps + 1,
        "learning_rate": 1e-6,
        "logging_steps": 1,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": device.type == "cpu",
        "bf16": compute_dtype(device) == torch.bfloat16,
        "gradient_checkpointing": work.checkpointing,
        "per_device_train_batch_size": work.micro_rows // (2 if work.method == "dpo" else 1),
        "gradient_accumulation_steps": work.rows // work.micro_rows,
    }
    arguments: dict[str, Any] = {"processing_class": work.tokenizer(), "callbacks": [Clock()]}
    if work.lora_rank:
        arguments["peft_config"] = peft.LoraConfig(r=work.lora_rank, target_modules="all-linear")
    if work.method == "grpo":
        options |= {"num_generations": GROUP, "max_completion_length": work.max_completion_tokens}
        arguments["reward_funcs"] = by_length
    else:
        options["max_length"] = None
    if work.method == "dpo" and not work.lora_rank:
        arguments["ref_model"] = work.model()
    name = work.method.upper()
    trainer = getattr(trl, f"{name}Trainer")(
        work.model(),
        args=getattr(trl, f"{name}Config")(**options),
        train_dataset=Dataset.from_list(work.columns()),
        **arguments,
    )
    with rlkern.patch(trainer, compile=work.compile) if patched else nullcontext() as handle:
        trainer.train()
    times, logs = [b - a for a, b in pairwise(ends)], trainer.state.log_history[1 : len(ends)]
    found: dict[str, Any] = {"seconds": median(times), **_per_token(work, times, logs)}
    return found | ({"patch": str(handle)} if patched else {})


# Liger patches transformers for the whole process, so its providers go last.
PROVIDERS: dict[str, tuple[Callable[..., dict[str, Any]], dict[str, Any]]] = {
    "trl": (in_trl, {}),
    "patched": (in_trl, {"patched": True}),
    "rlkern": (in_rlkern, {}),
    "trl-generate-batch": (in_trl, {"use_transformers_continuous_batching": True}),
    "trl-liger": (in_trl, {"use_liger_kernel": True}),
    "rlkern-liger": (in_rlkern, {"liger": True}),
}


def serves(provider: str, method: str) -> bool:
    return method == "grpo" or provider != "trl-generate-batch"


def time_steps(work: Workload, device: torch.device, provider: str) -> dict[str, Any]:
    """The median seconds of a step and the run's peak memory; or under "failed", the error."""
    function, options = PROVIDERS[provider]
    result: dict[str, Any] = {}
    AcceleratorState._reset_state(reset_partial_state=True)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        try:
            result["peak_bytes"] = peak_bytes(
                lambda: result.update(function(work, device, folder, **options)), device
            )
        except Exception as error:  # such as a peer that runs out of memory
            traceback.print_exc()
            result["failed"] = f"{type(error).__name__}: {error}"[:200]
    gc.collect()
    torch.cuda.empty_cache()
    return result
