"""A whole training step against TRL's, sampling included: `python -m benchmarks.step [CASE...]`.

Both trainers get the same weights, prompts, lengths, precision and tokens a micro-batch, and
neither recomputes layers. TRL runs without vLLM. Weights are random, so every completion has its
full length and an advantage, and rlkern can leave out no finished row and no dead one.

In the `tail` cases a bias on the end token gives geometric lengths, with a mean of an eighth of the
cap. The trainers then draw different lengths, so compare their `seconds_per_token`.
"""

import argparse
import gc
import json
import math
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState
from tokenizers import Tokenizer, models, pre_tokenizers

import rlkern
from benchmarks import shapes
from rlkern.cli.bench.measure import machine, peak_bytes
from rlkern.kernels import resolve_device
from rlkern.models.policy import compute_dtype
from rlkern.train.evaluate import Result

GROUP = 8


@dataclass(frozen=True)
class Case:
    shape: str
    method: str
    rows: int  # completions in a step
    prompt: int  # the mean length; each is within half of it
    completion: int  # GRPO's length, and DPO's mean
    micro_rows: int  # in one of TRL's forward passes
    lora_rank: int = 0
    steps: int = 3  # after one to warm up
    tail: bool = False


CASES = {
    "cpu-grpo": Case("SmolLM2-135M", "grpo", 16, 96, 96, 8, steps=2),
    "cpu-grpo-tail": Case("SmolLM2-135M", "grpo", 16, 64, 256, 8, steps=2, tail=True),
    "0.6b-grpo-tail": Case("Qwen3-0.6B", "grpo", 64, 256, 4096, 4, steps=1, tail=True),
    "cpu-dpo": Case("SmolLM2-135M", "dpo", 8, 96, 96, 8, steps=2),
    "0.6b-grpo": Case("Qwen3-0.6B", "grpo", 64, 256, 256, 16, steps=2),
    "0.6b-dpo": Case("Qwen3-0.6B", "dpo", 64, 256, 256, 16),
    "4b-grpo": Case("Qwen3-4B", "grpo", 64, 256, 256, 8, 16, steps=2),
    "4b-dpo": Case("Qwen3-4B", "dpo", 32, 256, 256, 8, 16),
    "cpu-gemma3-dpo": Case("small Gemma 3", "dpo", 8, 96, 96, 8, steps=1),
    "cpu-gpt-oss-dpo": Case("small gpt-oss", "dpo", 8, 96, 96, 8, steps=1),
    "cpu-qwen3.5-dpo": Case("small Qwen3.5", "dpo", 8, 96, 96, 8, steps=1),
    "gemma3-dpo": Case("Gemma3-1B", "dpo", 32, 512, 512, 4),
    "gpt-oss-dpo": Case("gpt-oss, 8 layers", "dpo", 32, 256, 256, 8, 16),
    "qwen3.5-dpo": Case("Qwen3.5-0.8B", "dpo", 32, 256, 256, 8),
}


def random_model(case: Case, device: torch.device) -> Any:
    dtype = compute_dtype(device) if case.lora_rank else torch.float32
    model = shapes.random_model(case.shape, device, dtype)
    if case.tail:
        bias = model.lm_head.weight.new_zeros(model.config.vocab_size)
        bias[0] = math.log(len(bias) / (case.completion / 8))
        model.lm_head.bias = torch.nn.Parameter(bias)
    return model


def word_tokenizer(case: Case) -> Any:
    vocabulary = {f"w{i}w": i for i in range(shapes.SHAPES[case.shape][1])}
    words = Tokenizer(models.WordLevel(vocabulary, "w1w"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w0w", pad_token="w0w"
    )


def data(case: Case) -> list[tuple[tuple[int, ...], ...]]:
    """A prompt and two completions a row. No two prompts share a prefix."""
    rng, per_prompt = random.Random(0), GROUP if case.method == "grpo" else 2

    def tokens(mean: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(2, 49152), k=rng.randint(mean // 2, mean * 3 // 2)))

    count = (case.steps + 1) * case.rows // per_prompt
    return [
        (tokens(case.prompt), tokens(case.completion), tokens(case.completion))
        for _ in range(count)
    ]


def columns(case: Case) -> dict[str, list[str]]:
    texts = [["".join(f" w{i}w" for i in tokens) for tokens in row] for row in data(case)]
    names = ("prompt", "chosen", "rejected")
    return dict(zip(names, map(list, zip(*texts, strict=True)), strict=True))


def by_length(completions: list[str], **_: Any) -> list[int]:
    return list(map(len, completions))


def per_token(case: Case, times: list[float], logs: list[dict[str, Any]]) -> dict[str, float]:
    """For a `tail` case, from each step's seconds and log. The first step is left out."""
    if not case.tail:
        return {}
    tokens = case.rows * sum(log["completions/mean_length"] for log in logs[1 : len(times)])
    return {"tokens": tokens, "seconds_per_token": sum(times[1:]) / tokens}


class Unevaluated:
    """Held-out results are no part of a step."""

    def evaluate(self, examples: Any) -> list[Result]:
        return [Result({"rows": len(examples)}, {})]


class TimedGRPO(Unevaluated, rlkern.GRPO):
    reference_seconds = 0.0


class TimedDPO(Unevaluated, rlkern.DPO):
    def prepare(self) -> None:
        first = self.examples[: self.config.prompts_per_step]
        self.policy_logprobs([example.trajectories for example in first], "warm-up")
        self.trainer.clock.lap()
        super().prepare()
        self.reference_seconds = sum(self.trainer.clock.lap().values())


def ours(case: Case, device: torch.device, folder: str, **options: Any) -> dict[str, Any]:
    trainer = rlkern.Trainer(
        random_model(case, device),
        word_tokenizer(case),
        output_dir=folder,
        lora_rank=case.lora_rank,
        max_steps=case.steps + 1,
        prompts_per_step=case.rows // (GROUP if case.method == "grpo" else 2),
        micro_batch_tokens=case.micro_rows * (case.prompt + case.completion),
        max_prompt_tokens=2 * case.prompt,
        eval_data=[{"prompt": "w2w", "chosen": "w3w", "rejected": "w4w"}],
        **options,
    )
    texts = columns(case)
    given = [dict(zip(texts, row, strict=True)) for row in zip(*texts.values(), strict=True)]
    if case.method == "grpo":
        stage = TimedGRPO(given, by_length, max_new_tokens=case.completion)
    else:
        stage = TimedDPO(given)
    trainer.fit(stage)
    reference = stage.reference_seconds / stage.steps
    rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    phases = {
        name[5:]: median(row[name] for row in rows[1:])
        for name in rows[0]
        if name.startswith("time/")
    }
    seconds = median(row["step_time"] for row in rows[1:]) + reference
    gap = rows[-1].get("sampling/sampling_logp_difference/mean")
    return {
        "seconds": seconds,
        "first": rows[0]["step_time"],
        "phases": phases | {"reference": reference},
        "logprob_gap": gap,
        **per_token(case, [row["step_time"] for row in rows], rows),
    }


def theirs(
    case: Case, device: torch.device, folder: str, *, patched: bool = False, **options: Any
) -> dict[str, Any]:
    import peft
    import trl
    from datasets import Dataset

    ends = [time.perf_counter()]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if device.type == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    per_row = 1 if case.method == "grpo" else 2
    options |= {
        "output_dir": folder,
        "max_steps": case.steps + 1,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        **({"logging_steps": 1} if case.tail else {}),
    }
    options |= {
        "use_cpu": device.type == "cpu",
        "bf16": device.type == "cuda",
        "gradient_checkpointing": False,
    }
    options |= {
        "per_device_train_batch_size": case.micro_rows // per_row,
        "gradient_accumulation_steps": case.rows // case.micro_rows,
    }
    texts = columns(case)
    lora = (
        peft.LoraConfig(r=case.lora_rank, target_modules="all-linear") if case.lora_rank else None
    )
    shared = {"processing_class": word_tokenizer(case), "peft_config": lora, "callbacks": [Clock()]}
    model = random_model(case, device)
    if case.method == "grpo":
        config = trl.GRPOConfig(
            num_generations=GROUP, max_completion_length=case.completion, **options
        )
        prompts = Dataset.from_dict({"prompt": texts["prompt"]})
        trainer = trl.GRPOTrainer(model, by_length, config, prompts, **shared)
    else:
        reference = None if lora else random_model(case, device)
        trainer = trl.DPOTrainer(
            model,
            reference,
            trl.DPOConfig(**options),
            train_dataset=Dataset.from_dict(texts),
            **shared,
        )
    with rlkern.patch(trainer) if patched else nullcontext():
        trainer.train()
    times = [b - a for a, b in pairwise(ends)]
    return {"seconds": median(times[1:]), **per_token(case, times, trainer.state.log_history)}


PROVIDERS = {
    "rlkern": (ours, {}),
    "trl": (theirs, {}),
    "trl, patched": (theirs, {"patched": True}),
    "rlkern --liger": (ours, {"liger": True}),
    "trl, liger": (theirs, {"use_liger_kernel": True}),
    "trl, generate_batch": (theirs, {"use_transformers_continuous_batching": True}),
}


def measure(case: Case, device: torch.device, name: str) -> dict[str, Any]:
    function, options = PROVIDERS[name]
    result: dict[str, Any] = {}
    AcceleratorState._reset_state(reset_partial_state=True)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        try:
            result["peak_bytes"] = peak_bytes(
                lambda: result.update(function(case, device, folder, **options)), device
            )
        except Exception as error:  # such as a peer that runs out of memory
            traceback.print_exc()
            result["failed"] = f"{type(error).__name__}: {error}"[:200]
    gc.collect()
    torch.cuda.empty_cache()
    return result


def step_rows(
    device: torch.device, names: list[str], providers: list[str]
) -> Iterator[dict[str, Any]]:
    for provider in providers:
        for name in names:
            if CASES[name].method == "grpo" or "generate_batch" not in provider:
                yield {
                    "name": name,
                    "provider": provider,
                    **measure(CASES[name], device, provider),
                    "case": asdict(CASES[name]),
                }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=list(CASES))
    # Liger patches transformers for the whole process, so those providers go last.
    parser.add_argument(
        "--providers", nargs="+", choices=list(PROVIDERS), default=["rlkern", "trl"]
    )
    args, where = parser.parse_args(), resolve_device()
    print(json.dumps(machine(where)))
    for row in step_rows(where, args.cases, args.providers):
        print(json.dumps(row), flush=True)
