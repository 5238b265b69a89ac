"""The sampler alone: `python -m benchmarks.sampling CASE...`.

Weights are random, and a row ends only at its length, which no sampler uses to order its rows.
Each group of eight rows has one prompt. `seconds` is a whole round. `tokens_per_second` counts the
prefill, but not the loading of weights.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from types import SimpleNamespace
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.launches import CountingBackend, count_launches
from benchmarks.shapes import long_tailed, random_model
from rlkern.cli.bench.measure import machine
from rlkern.kernels import attention, resolve_device
from rlkern.kernels.tensors import keep_freed_memory
from rlkern.models.compiling import Compiler
from rlkern.models.policy import Policy, compute_dtype
from rlkern.models.tuning import Tuning
from rlkern.rollout.local import Engine, Route
from rlkern.rollout.sampler import Request, Sampling, generate, make_sampler
from rlkern.rollout.scheduler import BLOCK

GROUP = 8
H100_BYTES_PER_SECOND = 3.0e12


@dataclass(frozen=True)
class Case:
    shape: str
    rows: int
    prompt: int
    completion: int  # each row's length, or the cap of long-tailed ones
    tail: bool = False
    at_a_time: int | None = None
    lora_rank: int = 0

    @property
    def lengths(self) -> list[int]:
        return (
            long_tailed(self.rows, self.completion) if self.tail else [self.completion] * self.rows
        )


CASES = {
    "cpu-tail": Case("tiny", 512, 32, 256, tail=True, at_a_time=64),
    "cpu-1": Case("SmolLM2-135M", 1, 96, 96),
    "cpu-16": Case("SmolLM2-135M", 16, 96, 96),
    "cpu-64": Case("SmolLM2-135M", 64, 96, 96),
    "0.6b": Case("Qwen3-0.6B", 64, 256, 256),
    "0.6b-tail": Case("Qwen3-0.6B", 512, 256, 4096, tail=True),
    "4b-tail": Case("Qwen3-4B", 64, 256, 16384, tail=True, lora_rank=16),
}


def make_policy(case: Case, device: torch.device, compiled: bool) -> Policy:
    dtype = compute_dtype(device) if case.lora_rank else torch.float32
    model = random_model(
        case.shape, device, dtype, max_position_embeddings=2 * case.completion + case.prompt
    )
    tuning = Tuning(case.lora_rank, compile=compiled)
    policy = Policy(model, SimpleNamespace(eos_token_id=0), device, tuning)
    policy.eos_ids = []
    return policy


def requests(prompt: int, lengths: Sequence[int]) -> list[Request]:
    def tokens(group: int) -> tuple[int, ...]:
        return tuple(Random(group).choices(range(2, 1024), k=prompt))

    return [Request(tokens(row // GROUP), length, row) for row, length in enumerate(lengths)]


def seconds(sampler: Any, rows: Sequence[Request], wave: int | None = None) -> float:
    """With `wave`, each so many rows wait for the ones before them."""
    start, wave = time.perf_counter(), wave or len(rows)
    with sampler.loaded():
        for first in range(0, len(rows), wave):
            generate(sampler, rows[first : first + wave], Sampling())
    return time.perf_counter() - start


def least_bytes(policy: Policy, case: Case) -> int:
    """What decoding must read: the weights at each step of the longest row, and the cache."""
    config, size = policy.model.config, policy.dtype.itemsize
    slot = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * size
    weights = size * sum(weight.numel() for weight in policy.model.parameters())
    cached = sum(length * (case.prompt + length // 2) for length in case.lengths)
    return weights * max(case.lengths) + slot * cached


def matmul_seconds(policy: Policy, rows: int) -> float:
    """One step's matmuls alone."""
    linear = attention.select("auto", policy.device, policy.dtype).linear
    layers = [layer for layer in policy.model.modules() if isinstance(layer, torch.nn.Linear)]
    inputs = {size: torch.randn(rows, size) for size in {layer.in_features for layer in layers}}
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for layer in layers:
            linear(inputs[layer.in_features], layer.weight.detach(), None)
        times.append(time.perf_counter() - start)
    return min(times)


def measure(case: Case, policy: Policy, sampler: Any) -> dict[str, Any]:
    rows, tokens = requests(case.prompt, case.lengths), sum(case.lengths)
    seconds(sampler, requests(case.prompt, [2] * case.rows))  # compiles
    sampler.metrics()
    taken = seconds(sampler, rows)
    logged = {key.removeprefix("sampling/"): value for key, value in sampler.metrics().items()}
    result = {"seconds": taken, **logged}
    if policy.device.type == "cuda":
        result["over_h100_limit"] = taken * H100_BYTES_PER_SECOND / least_bytes(policy, case)
    elif case.tail:
        mean = round(tokens / case.rows)
        even = seconds(sampler, requests(case.prompt, [mean] * case.rows)) / (mean * case.rows)
        result["token_over_even"] = taken / tokens / even
        result["in_waves"] = seconds(sampler, rows, case.at_a_time) / tokens / even
    else:
        result["matmuls_allow"] = case.rows / matmul_seconds(policy, case.rows)
    return result | {"path": sampler.path}


def step_launches(compiled: bool, layers: int = 28) -> Counter[str]:
    """Of a GPU's step for a narrow Qwen3-0.6B, counted on a CPU, with one for attention."""

    def one_launch(*arguments: Any) -> torch.Tensor:
        with _disable_current_modes():
            out = attention.reference.attend(*arguments)
        return out.clone()

    class AsOnGpu(Engine):
        def _routes(self) -> Iterator[Route]:
            compiler = Compiler(CountingBackend()) if compiled else None
            yield Route("counted", one_launch, burst=BLOCK, joins=True, compiler=compiler)

        @contextmanager
        def _running(self) -> Iterator[None]:
            with torch.no_grad(), self.source.autocast():  # inference mode would hide the casts
                yield

    sizes = {"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
    cpu = torch.device("cpu")
    model = random_model("Qwen3-0.6B", cpu, torch.float32, num_hidden_layers=layers, **sizes)
    policy = Policy(model, SimpleNamespace(eos_token_id=0), cpu)
    policy.dtype, policy.eos_ids = torch.bfloat16, []
    # On a CPU alone, Inductor would give RoPE's `cat` kernels of its own.
    with inductor_config.patch(force_pointwise_cat=True), (engine := AsOnGpu(policy)).loaded():
        one, two = (
            count_launches(partial(engine.generate, requests(1, [steps] * GROUP), Sampling()))
            for steps in (1, 2)
        )
    return two - one


def sampling_rows(
    device: torch.device,
    names: Sequence[str],
    sampler_name: str | None = None,
    compiled: bool = False,
) -> Iterator[dict[str, Any]]:
    """Cases that follow each other share their model and sampler if they can."""
    built = None
    for name in names:
        if name == "launches":
            launches = step_launches(compiled)
            yield {"name": name, "total": launches.total(), **launches}
            continue
        case = CASES[name]
        if built != (setup := replace(case, rows=0)):
            policy = sampler = None  # frees the last model first
            built, policy = setup, make_policy(case, device, compiled)
            sampler = make_sampler(sampler_name, policy, case.at_a_time)
        yield {"name": name, **measure(case, policy, sampler)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=[*CASES, "launches"])
    parser.add_argument("--sampler", help="vllm, or module:function")
    parser.add_argument("--compile", action="store_true", help="the layers, as a long run does")
    args, where = parser.parse_args(), resolve_device()
    keep_freed_memory()
    print(json.dumps(machine(where)))
    for line in sampling_rows(where, args.cases, args.sampler, args.compile):
        print(json.dumps(line), flush=True)
