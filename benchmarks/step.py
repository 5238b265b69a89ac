"""A whole training step against TRL's, sampling included: `python -m benchmarks.step [CASE...]`.

Both trainers get the same weights, prompts, lengths, precision and tokens a micro-batch, and
neither recomputes layers. TRL runs without vLLM. Weights are random, so every completion has its
full length and an advantage, and rlkern can leave out no finished row and no dead one.

In the `tail` cases a bias on the end token gives geometric lengths, with a mean of an eighth of the
cap. The trainers then draw different lengths, so compare their `seconds_per_token`.
"""

import argparse
import json
import math
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks import shapes
from rlkern.cli.bench.measure import machine
from rlkern.cli.bench.trainers import GROUP, PROVIDERS, Workload, serves, time_steps
from rlkern.kernels import resolve_device
from rlkern.models.policy import compute_dtype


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


def workload(case: Case, device: torch.device) -> Workload:
    texts = [["".join(f" w{i}w" for i in tokens) for tokens in row] for row in data(case)]
    return Workload(
        case.method,
        lambda: random_model(case, device),
        lambda: word_tokenizer(case),
        [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in texts],
        rows=case.rows,
        micro_rows=case.micro_rows,
        micro_tokens=case.micro_rows * (case.prompt + case.completion),
        max_prompt_tokens=2 * case.prompt,
        max_completion_tokens=case.completion,
        steps=case.steps,
        lora_rank=case.lora_rank,
    )


def step_rows(
    device: torch.device, names: list[str], providers: list[str]
) -> Iterator[dict[str, Any]]:
    for provider in sorted(providers, key=list(PROVIDERS).index):
        for name in names:
            if serves(provider, CASES[name].method):
                yield {
                    "name": name,
                    "provider": provider,
                    **time_steps(workload(CASES[name], device), device, provider),
                    "case": asdict(CASES[name]),
                }


def gpu_rows(device: torch.device) -> Iterator[dict[str, Any]]:
    """For the GPU check, whose deadline may cut off stock TRL."""
    for provider in ("rlkern", "patched", "trl"):
        yield from step_rows(device, ["0.6b-dpo", "0.6b-grpo"], [provider])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=list(CASES))
    parser.add_argument(
        "--providers", nargs="+", choices=list(PROVIDERS), default=["trl", "patched", "rlkern"]
    )
    args, where = parser.parse_args(), resolve_device()
    print(json.dumps(machine(where)))
    for row in step_rows(where, args.cases, args.providers):
        print(json.dumps(row), flush=True)
