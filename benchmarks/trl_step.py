"""A whole TRL step, with and without `rlkern.patch`: `python -m benchmarks.trl_step`.

One trainer takes turns with and without the patch. Its seed is reset before each step and its
learning rate is 0, so both sample the same completions. TRL runs without vLLM.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from typing import Any

import torch
import trl
from datasets import Dataset

import rlkern
from rlkern.kernels import resolve_device
from rlkern.models.loading import DEFAULT_MODEL
from rlkern.recipes.word_problems import word_problems
from rlkern.tools.bench.measure import interleaved, machine, peak_bytes


def trainers(model: str, folder: str, device: torch.device) -> Iterator[Any]:
    questions = [question for question, _ in word_problems()[0][:64:8]]
    shared = {"output_dir": folder, "max_steps": 1, "learning_rate": 0.0, "report_to": "none"}
    shared |= {"save_strategy": "no", "disable_tqdm": True, "gradient_checkpointing": False}
    shared |= {"use_cpu": device.type == "cpu", "bf16": device.type == "cuda"}
    grpo = trl.GRPOConfig(per_device_train_batch_size=8, max_completion_length=64, **shared)
    prompts = Dataset.from_dict({"prompt": questions})
    yield trl.GRPOTrainer(
        model, lambda completions, **_: list(map(len, completions)), grpo, prompts
    )
    texts = {"chosen": [" ".join(questions[:3])] * 8, "rejected": [" ".join(questions[3:6])] * 8}
    pairs = Dataset.from_dict({"prompt": questions, **texts})
    yield trl.DPOTrainer(
        model, args=trl.DPOConfig(per_device_train_batch_size=4, **shared), train_dataset=pairs
    )


def measure(trainer: Any, device: torch.device) -> dict[str, Any]:
    def step(patched: bool) -> None:
        torch.manual_seed(0)
        trainer._buffered_inputs = None  # or GRPO would train on the step before's rollouts
        with rlkern.patch(trainer) if patched else nullcontext(), redirect_stdout(sys.stderr):
            trainer.train()

    steps = {"stock": lambda: step(False), "patched": lambda: step(True)}
    interleaved({"warm-up": steps["patched"]}, device, 1)
    peaks = {name: peak_bytes(own, device) for name, own in steps.items()}
    return {
        "trainer": type(trainer).__name__,
        "seconds": interleaved(steps, device, 3),
        "peak_bytes": peaks,
    }


if __name__ == "__main__":
    where = resolve_device()
    print(json.dumps(machine(where)))
    with tempfile.TemporaryDirectory() as scratch:
        for own in trainers(sys.argv[1] if sys.argv[1:] else DEFAULT_MODEL, scratch, where):
            print(json.dumps(measure(own, where)), flush=True)
