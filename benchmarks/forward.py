"""The training pass alone: `python -m benchmarks.forward [time] [counts] [memory]`.

`time` is one micro-batch of GRPO, forward and backward, over the bare matmuls that it must do.
`counts` are the launches and saved bytes of Qwen3-0.6B's 28 layers in bf16, counted on a CPU.
`memory` is the peak of one attention layer's pass on a long shared prompt.
"""

import argparse
import json
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

import rlkern
from benchmarks.launches import CountingBackend, count_launches, saved_bytes
from benchmarks.step import CASES, GROUP, Case, random_model, word_tokenizer
from rlkern.cli.bench.measure import machine, peak_bytes
from rlkern.kernels import resolve_device
from rlkern.kernels.tensors import keep_freed_memory
from rlkern.models import policy as policies
from rlkern.models.compiling import Compiler
from rlkern.models.policy import Policy
from rlkern.models.prefixes import Tokens
from rlkern.models.tuning import Tuning

_REPEATS = 2


class Row(NamedTuple):
    prompt: Tokens
    completion: Tokens

    @property
    def actions(self) -> list[bool]:
        return [True] * len(self.completion)


def groups(rows: int, prompt: int, completion: int) -> list[Row]:
    rng = random.Random(0)
    prompts = [tuple(rng.choices(range(2, 999), k=prompt)) for _ in range(0, rows, GROUP)]
    return [
        Row(prompts[row // GROUP], (2 + row, *rng.choices(range(2, 999), k=completion - 1)))
        for row in range(rows)
    ]


def train(policy: Policy, rows: list[Row]) -> None:
    with policy.autocast():
        advantages = torch.linspace(-1, 1, len(rows), device=policy.device)
        out = rlkern.grpo_loss(*policy.head_input(rows), advantages, **policy.head.options)
    out.loss.backward()


def bare_matmuls(policy: Policy, rows: list[Row]) -> Callable[[], None]:
    """The three matmuls of each linear layer, on the tokens that it must see."""
    sequences = [(row.prompt + row.completion)[:-1] for row in rows]
    tokens = len({tokens[: n + 1] for tokens in sequences for n in range(len(tokens))})
    scored = sum(len(row.completion) for row in rows)
    operands, work = {}, []
    for linear in (module for module in policy.model.modules() if isinstance(module, nn.Linear)):
        count = scored if linear is policy.head.linear else tokens
        weight = linear.weight.detach().to(policy.dtype)
        if weight.shape not in operands:
            shapes = [(count, weight.shape[1]), (count, len(weight)), weight.shape]
            operands[weight.shape] = [weight.new_ones(shape) for shape in (shapes[0], *shapes)]
        work.append((weight, *operands[weight.shape]))

    def run() -> None:
        for weight, x, dx, y, dw in work:
            torch.mm(x, weight.T, out=y)
            torch.mm(y, weight, out=dx)
            torch.mm(y.T, x, out=dw)

    return run


def seconds(function: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    function()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def timed(device: torch.device) -> Iterator[dict[str, Any]]:
    case = CASES["0.6b-grpo" if device.type == "cuda" else "cpu-grpo"]
    policy = Policy(random_model(case, device), word_tokenizer(case), device)
    rows = groups(case.micro_rows, case.prompt, case.completion)
    compiling = seconds(lambda: policy.plan_run(10**12), device)
    compiler, bare = policy.packed.compiler, bare_matmuls(policy, rows)

    def layers(compiled: bool) -> None:
        policy.packed.use(compiler if compiled else None)
        train(policy, rows)

    runs = {"matmuls": bare, "eager": lambda: layers(False), "compiled": lambda: layers(True)}
    rounds = [[seconds(run, device) for run in runs.values()] for _ in range(1 + _REPEATS)]
    best = dict(zip(runs, map(min, zip(*rounds[1:], strict=True)), strict=True))
    ratios = {f"{name} over matmuls": best[name] / best["matmuls"] for name in list(runs)[1:]}
    yield {"shape": case.shape, **best, **ratios, "compiling": compiling, "path": policy.path}


def counted(device: torch.device) -> Iterator[dict[str, Any]]:
    """On 32 tokens. Launches do not depend on their number, and activations grow with it."""
    rows, cpu = groups(GROUP, 8, 4), torch.device("cpu")
    for rank in (0, 16):
        case, backend = replace(CASES["0.6b-grpo"], lora_rank=rank), CountingBackend()
        model = random_model(case, cpu).to(torch.bfloat16 if rank else torch.float32)
        with mock.patch.object(policies, "compute_dtype", lambda _: torch.bfloat16):
            policy = Policy(model, word_tokenizer(case), cpu, Tuning(rank))

        def forward(policy: Policy = policy) -> torch.Tensor:
            policy.model.zero_grad()
            with policy.autocast():
                return policy.head_input(rows).hidden.sum()

        policy.packed.use(Compiler(backend))
        launches = count_launches(lambda: forward().backward())
        yield {
            "lora_rank": rank,
            "launches": launches.total(),
            "by operator": dict(launches.most_common(8)),
            "graphs": backend.graphs,
            "saved_bytes": saved_bytes(forward, policy.model),
        }


def memory(device: torch.device) -> Iterator[dict[str, Any]]:
    case = Case("one layer", "grpo", GROUP, 0, 0, GROUP)
    policy = Policy(random_model(case, device), word_tokenizer(case), device)
    for length in (2048, 4096, 8192):
        rows = groups(2, length // 2, length // 2)
        peak = peak_bytes(lambda rows=rows: train(policy, rows), device)
        yield {"tokens": length, "peak_bytes": peak}


PARTS = {"time": timed, "counts": counted, "memory": memory}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(PARTS))
    args, where = parser.parse_args(), resolve_device()
    keep_freed_memory()  # as the trainer does
    print(json.dumps(machine(where)))
    for part in args.parts:
        for result in PARTS[part](where):
            print(json.dumps({"part": part, **result}), flush=True)
