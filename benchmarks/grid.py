"""The head's table in docs/performance.md: `python -m benchmarks.grid > head.jsonl`."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

import rlkern
from rlkern.cli.bench import table
from rlkern.cli.bench.cases import Case
from rlkern.cli.bench.measure import interleaved, machine, run_case
from rlkern.kernels import resolve_device

GPU_HEADS = [(4096, 151936, None), (1024, 151936, None), (2304, 256000, 30.0)]
OURS = ["bare", "rlkern"]
PEERS = ["eager", "torch.compile", "trl", "liger", "liger-op", "verl"]


def gpu_cases() -> Iterator[tuple[Case, list[str]]]:
    """The GPU check has a deadline, so untimed cells come first, and compiling peers last."""
    quick = [*OURS, "trl"]
    yield Case(5000, 1600, 50257), quick
    for hidden in (4096, 1024):
        yield Case(8192, hidden, 151936, "distill"), [*quick, "rlkern:triton", "liger"]
        yield Case(8192, hidden, 151936, "sft"), [*OURS, "liger"]
    for hidden, vocab, softcap in GPU_HEADS:
        for options in ({}, {"frozen": True}, {"loss": "dpo"}):
            yield Case(8192, hidden, vocab, softcap=softcap, **options), quick  # type: ignore[arg-type]
        for tokens in (64, 2048, 32768):
            yield Case(tokens, hidden, vocab, softcap=softcap), quick
    yield Case(8192, 4096, 151936, zero_advantage=0.5), quick
    yield Case(8192, 4096, 151936, support=64), quick
    yield Case(8192, 4096, 151936), OURS + PEERS
    yield Case(8192, 4096, 151936, "dpo", masked=0.5), OURS + PEERS
    yield Case(8192, 1024, 151936), OURS + PEERS


def cpu_cases() -> Iterator[tuple[Case, list[str]]]:
    head = (576, 49152)
    yield Case(2048, *head, dtype="float32"), OURS + PEERS
    yield Case(2048, *head, dtype="float32", frozen=True), OURS + PEERS
    yield Case(2048, *head, "dpo", "float32", masked=0.5), OURS + PEERS
    yield Case(2048, *head, dtype="float32", zero_advantage=0.5), [*OURS, "trl"]
    yield Case(2048, *head, dtype="float32", support=64), [*OURS, "trl"]
    yield Case(64, *head, dtype="float32"), OURS + PEERS
    yield Case(64, *head), OURS + PEERS
    for dtype in ("float32", "bfloat16"):
        for frozen in (False, True):
            yield Case(1200, 768, 50257, dtype=dtype, frozen=frozen), OURS
    yield Case(2048, *head), OURS
    yield Case(2048, *head, frozen=True), OURS
    yield Case(1024, 1024, 151936, softcap=30.0), OURS


def head_rows(device: torch.device) -> Iterator[dict[str, Any]]:
    for case, names in gpu_cases() if device.type == "cuda" else cpu_cases():
        results = run_case(
            case, device, names, 3 if len(names) > len(OURS) and device.type == "cpu" else 5
        )
        print(f"\n{case}\n{table(results)}", file=sys.stderr, flush=True)
        yield {"case": asdict(case), "results": results}


def logits_rows(device: torch.device) -> Iterator[dict[str, Any]]:
    """`token_logprobs` on given logits, forward only. It reads what a copy reads and writes."""
    gpu = device.type == "cuda"
    for tokens, vocab in [(8192, 151936), (8192, 50257)] if gpu else [(2048, 49152), (64, 50257)]:
        for dtype in (torch.float32, torch.bfloat16):
            logits = torch.randn(tokens, vocab, device=device, dtype=dtype).mul_(3)
            seconds = _time_logits(logits, ["triton", "cuda"] if gpu else ["cpu"])
            print(tokens, vocab, dtype, seconds, file=sys.stderr, flush=True)
            yield {"logits": [tokens, vocab, str(dtype)], "seconds": seconds}


def _time_logits(logits: torch.Tensor, backends: list[str]) -> dict[str, float]:
    targets = torch.randint(logits.shape[1], logits.shape[:1], device=logits.device)
    spare = torch.empty_like(logits)
    steps = {
        "copy": lambda: spare.copy_(logits),
        "log_softmax": lambda: logits.log_softmax(1).gather(1, targets[:, None]),
        **{
            name: lambda name=name: rlkern.token_logprobs(logits, targets, backend=name)
            for name in backends
        },
    }
    interleaved(steps, logits.device, 1)
    return interleaved(steps, logits.device, 9)


if __name__ == "__main__":
    where = resolve_device()
    print(json.dumps(machine(where)))
    for rows in (logits_rows, head_rows):
        for row in rows(where):
            print(json.dumps(row), flush=True)
