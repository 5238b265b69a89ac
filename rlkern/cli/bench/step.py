"""`rlkern bench step`: a whole TRL step, stock against patched, on a user's model and text."""

import json
from dataclasses import asdict, dataclass
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from transformers import AutoTokenizer

from rlkern.cli.bench.measure import machine
from rlkern.cli.bench.trainers import PROVIDERS, ROWS_PER_PROMPT, Workload, serves, time_steps
from rlkern.kernels import resolve_device
from rlkern.models import causal_lm
from rlkern.models.loading import pretrained
from rlkern.models.policy import compute_dtype
from rlkern.options import InputError, check_choice, check_count, option
from rlkern.train.config import DEFAULT_MODEL
from rlkern.train.data import holds_pairs, read_conversation, read_pair, read_rows


@dataclass(frozen=True)
class Config:
    data: str | None = option(None, "prompts with replies, or pairs: a file or a hub name")
    model: str = option(DEFAULT_MODEL, "a hub name or a folder")
    methods: str = option("grpo,dpo,sft", "which trainers to time")
    rows: int = option(16, "completions in a step: 8 to a GRPO prompt, and 2 to a DPO pair")
    micro_rows: int = option(8, "completions in one of TRL's micro-batches")
    max_new_tokens: int = option(256, "GRPO's token budget")
    lora_rank: int = option(0, "train LoRA adapters of this rank; 0 trains every weight")
    gradient_checkpointing: bool = option(False, "recompute layers to save memory")
    compile: bool = option(False, "compile rlkern's layers, as a long run would")
    steps: int = option(2, "timed steps after one to warm up; the table shows the median")
    providers: str = option("trl,patched", f"of {', '.join(PROVIDERS)}")
    json: bool = option(False, "print JSON instead of a table")

    def __post_init__(self) -> None:
        if not self.data:
            raise InputError("--data is needed, because the speed-up depends on the text's lengths")
        for name in ("rows", "micro_rows", "max_new_tokens", "steps"):
            check_count(name, getattr(self, name))
        check_count("lora_rank", self.lora_rank, at_least=0)
        for name in self.providers.split(","):
            check_choice("providers", name, PROVIDERS)
        for method in self.methods.split(","):
            check_choice("methods", method, ROWS_PER_PROMPT)
            if self.rows % ROWS_PER_PROMPT[method]:
                raise InputError(f"{method} needs --rows to divide by {ROWS_PER_PROMPT[method]}")
        if self.rows % self.micro_rows:
            raise InputError("--rows must divide by --micro-rows")
        if "dpo" in self.methods and self.micro_rows % 2:
            raise InputError("dpo needs an even --micro-rows")


def _pairs(source: str, count: int) -> list[dict[str, Any]]:
    """The first rows, as messages. A row with one reply takes the next row's as rejected."""
    rows, pairs = read_rows(source), []
    if len(rows) <= count:
        raise InputError(f"{source} has {len(rows)} rows, and this step needs {count + 1}")
    for row, following in pairwise(rows[: count + 1]):
        if holds_pairs(row):
            prompt, chosen, rejected = read_pair(row)
        else:
            (prompt, chosen), (_, rejected) = read_conversation(row), read_conversation(following)
        turns = {"prompt": prompt.messages, "chosen": chosen, "rejected": rejected}
        pairs.append({name: list(map(dict, messages)) for name, messages in turns.items()})
    return pairs


def _workload(config: Config, method: str, device: torch.device) -> Workload:
    """Every step has the same rows, so that no provider's shuffle gives it shorter ones."""
    pairs = _pairs(str(config.data), config.rows // ROWS_PER_PROMPT[method])
    tokenizer = pretrained(AutoTokenizer, config.model)
    if not tokenizer.chat_template:
        raise InputError(f"{config.model} has no chat template, which TRL needs for messages")

    def longest(*names: str) -> int:
        chats = [[turn for name in names for turn in pair[name]] for pair in pairs]
        return max(map(len, tokenizer.apply_chat_template(chats, return_dict=False)))

    def model() -> Any:
        in_bf16 = compute_dtype(device) == torch.bfloat16
        options = {"frozen": bool(config.lora_rank), "keep_frozen": in_bf16}
        return causal_lm.load(config.model, None, **options)[0].to(device)

    width = longest("prompt") + config.max_new_tokens
    if method != "grpo":
        width = max(longest("prompt", "chosen"), longest("prompt", "rejected"))
    return Workload(
        method,
        model,
        lambda: pretrained(AutoTokenizer, config.model),
        pairs,
        rows=config.rows,
        micro_rows=config.micro_rows,
        micro_tokens=config.micro_rows * width,
        max_prompt_tokens=width,
        max_completion_tokens=config.max_new_tokens,
        steps=config.steps,
        lora_rank=config.lora_rank,
        checkpointing=config.gradient_checkpointing,
        compile=config.compile,
    )


def table(results: dict[str, dict[str, dict[str, Any]]]) -> str:
    lines = [f"{'':26}{'s a step':>10}{'speed-up':>10}{'peak GiB':>10}"]
    for method, by_provider in results.items():
        stock = by_provider.get("trl", {}).get("seconds")
        for provider, result in by_provider.items():
            cells = f"failed: {result.get('failed')}"
            if "failed" not in result:
                seconds, peak = result["seconds"], result["peak_bytes"]
                ratio = f"{stock / seconds:.2f}x" if stock else "-"
                cells = f"{seconds:10.2f}{ratio:>10}{f'{peak / 2**30:.2f}' if peak else '-':>10}"
            lines.append(f"{method:6}{provider:20}{cells}")
        if line := by_provider.get("patched", {}).get("patch"):
            lines.append(f"{'':6}{line}")
    return "\n".join(lines)


def main(config: Config) -> None:
    try:
        import_module("trl")
    except ModuleNotFoundError:
        raise InputError("rlkern bench step needs TRL: pip install trl") from None
    device = resolve_device()
    workloads = {name: _workload(config, name, device) for name in config.methods.split(",")}
    results: dict[str, dict[str, Any]] = {name: {} for name in workloads}
    for provider in sorted(config.providers.split(","), key=list(PROVIDERS).index):
        for method, work in workloads.items():
            if serves(provider, method):
                results[method][provider] = time_steps(work, device, provider)
    if config.json:
        print(json.dumps({**machine(device), "case": asdict(config), "results": results}, indent=2))
    else:
        print(f"{machine(device)['device']}: {config.model}\n{table(results)}")
