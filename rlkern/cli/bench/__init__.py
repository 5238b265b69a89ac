"""`rlkern bench`: the head's forward and backward on this device, beside every installed peer."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any

from rlkern.cli.bench.cases import LOSSES, Case
from rlkern.cli.bench.measure import machine, run_case
from rlkern.cli.bench.providers import BACKEND_PROVIDERS, PROVIDERS
from rlkern.kernels import resolve_device
from rlkern.options import InputError, check_choice, check_count, check_number, option

_DEFAULT_HEAD = {"hidden": 576, "vocab": 49152, "softcap": None}


@dataclass(frozen=True)
class Config:
    model: str | None = option(None, "take the head's shape from this model's config")
    tokens: int = option(2048, "N, rounded down to whole rows")
    hidden: int | None = option(None, "H; without it, the model's or 576")
    vocab: int | None = option(None, "V; without it, the model's or 49152")
    softcap: float | None = option(None, "without it, the model's or none")
    loss: str = option("grpo", ", ".join(LOSSES))
    dtype: str | None = option(None, "without it, bfloat16 on a GPU and float32 on a CPU")
    frozen: bool = option(False, "the head needs no gradient, as under LoRA")
    masked: float = option(0.0, "the share of tokens that are prompt or padding")
    zero_advantage: float = option(0.0, "the share of rows whose advantage is 0")
    support: int | None = option(None, "normalise over this many ids a token")
    device: str | None = option(None, "without it, the GPU if there is one")
    providers: str = option(",".join(PROVIDERS), "also rlkern:BACKEND")
    repeats: int = option(3, "timed rounds; the table shows the median")
    json: bool = option(False, "print JSON instead of a table")

    def __post_init__(self) -> None:
        for name in ("tokens", "hidden", "vocab", "support", "repeats"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name in ("masked", "zero_advantage"):
            check_number(name, getattr(self, name), at_least=0, below=1)
        check_choice("loss", self.loss, LOSSES)
        check_choice("dtype", self.dtype or "float32", ("float32", "bfloat16", "float16"))
        for name in self.providers.split(","):
            check_choice("providers", name, PROVIDERS | BACKEND_PROVIDERS)
        if self.softcap is not None:
            check_number("softcap", self.softcap, above=0)
        if self.zero_advantage and self.loss != "grpo":
            raise InputError("--zero-advantage applies only to --loss grpo")
        if self.support and self.loss not in ("grpo", "dpo", "sft"):
            raise InputError("--support applies only to --loss grpo, dpo and sft")


def model_head(name: str) -> dict[str, Any]:
    from transformers import AutoConfig

    from rlkern.models.loading import pretrained

    config = pretrained(AutoConfig, name).get_text_config()
    caps = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
    softcap = next(filter(None, (getattr(config, cap, None) for cap in caps)), None)
    return {"hidden": config.hidden_size, "vocab": config.vocab_size, "softcap": softcap}


def table(results: dict[str, dict[str, Any]]) -> str:
    def cell(value: float | None, form: str, unit: float | None = 1) -> str:
        return f"{'-' if value is None or not unit else format(value / unit, form):>11}"

    headings = ("ms", "x bare", "x rlkern", "peak MiB", "logp error", "dX error")
    lines = [f"{'':22}" + "".join(f"{heading:>11}" for heading in headings)]
    bases = [results.get(name, {}).get("seconds") for name in ("bare", "rlkern")]
    for name, result in results.items():
        cells = [cell(result.get("seconds"), ".2f", unit) for unit in (1e-3, *bases)]
        cells += [cell(result.get("peak_bytes"), ".0f", 1 << 20)]
        cells += [cell(result.get(error), ".1e") for error in ("logprob_error", "grad_error")]
        lines.append(
            f"{name:22}"
            + (f"skipped: {result['skipped']}" if "skipped" in result else "".join(cells))
        )
    return "\n".join(lines)


def main(config: Config) -> None:
    try:
        device = resolve_device(config.device or None)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device {config.device}: {error}") from None
    given = {f.name: value for f in fields(Case) if (value := getattr(config, f.name)) is not None}
    defaults = {"dtype": "float32" if device.type == "cpu" else "bfloat16"}
    case = Case(**defaults | (model_head(config.model) if config.model else _DEFAULT_HEAD) | given)
    if case.support and case.support > case.vocab:
        raise InputError(f"--support is {case.support}, but there are only {case.vocab} ids")
    results = run_case(case, device, config.providers.split(","), config.repeats)
    if config.json:
        print(json.dumps({**machine(device), "case": asdict(case), "results": results}, indent=2))
    else:
        print(f"{machine(device)['device']}: {case}\n{table(results)}")
