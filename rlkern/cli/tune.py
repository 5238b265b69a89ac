"""`rlkern tune`: checks and times the head's kernels on this GPU, and caches the fastest."""

from dataclasses import dataclass

from rlkern import tuner
from rlkern.cli.bench import model_head
from rlkern.kernels import resolve_device
from rlkern.kernels.head import routes, streaming
from rlkern.kernels.trials import verdict
from rlkern.options import InputError, RunError, check_choice, check_count, check_number, option


@dataclass(frozen=True)
class Config:
    model: str | None = option(None, "take the head's shape from this model's config")
    hidden: int | None = option(None, "H; without it, the model's")
    vocab: int | None = option(None, "V; without it, the model's")
    softcap: float | None = option(None, "without it, the model's or none")
    bias: bool = option(False, "the head has a bias")
    dtype: str = option("bfloat16", "of the matmuls")
    seconds: float = option(tuner.SECONDS, "the most time for the head, and again for given logits")

    def __post_init__(self) -> None:
        if not self.model and None in (self.hidden, self.vocab):
            raise InputError("give --model, or --hidden and --vocab")
        for name in ("hidden", "vocab"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_choice("dtype", self.dtype, ("float32", "bfloat16", "float16"))
        check_number("seconds", self.seconds, above=0)


def main(config: Config) -> None:
    head = model_head(config.model) if config.model else {}
    hidden, vocab = config.hidden or head["hidden"], config.vocab or head["vocab"]
    capped = bool(config.softcap or head.get("softcap"))
    device, shape = resolve_device(), routes.Shape(hidden, vocab, config.dtype, capped, config.bias)
    if not tuner.candidates(device, shape):
        print("nothing to tune: the other kernels need Triton and an NVIDIA GPU from sm_80")
        return
    report = tuner.tune(device, shape, config.seconds)
    for name, outcome in report.verdicts.items():
        print(f"{name:46}{outcome}")
    if device.type == "cuda":
        trial = streaming.objection, device, config.dtype, vocab
        print(f"{'streamed logits':46}{verdict(*trial, seconds=config.seconds) or 'chosen'}")
    if not report.complete:
        raise RunError("tuning could not finish; the earlier choice, if there is one, stays")
    if routes.cached(device, shape) != report.route:
        raise RunError(f"{routes.cache_folder(device)} cannot be written; set XDG_CACHE_HOME")
    print(f"{shape}: {report.route}")
