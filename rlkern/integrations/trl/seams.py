"""What the patch assumes of TRL, and the checks that it still holds."""

import inspect
from dataclasses import fields
from importlib import import_module
from importlib.metadata import version
from typing import Any

from rlkern.models.lora import unwrap

# What each trainer reads from its policy's output, beside the log-probs and the entropy.
SUMMARIES = {
    "GRPOTrainer": (),
    "RLOOTrainer": (),
    "DPOTrainer": ("mean_logits", "is_top1"),
    "KTOTrainer": ("mean_logits",),
    "SFTTrainer": ("is_top1",),
    "DistillationTrainer": (),
}
ONLINE = ("GRPOTrainer", "RLOOTrainer")
DISTILLATION = "DistillationTrainer"  # it samples too, but does not call the fused head
_FIELDS = {
    *("log_probs", "entropy", "mean_logits", "is_top1"),
    *("log_sum_sq_probs", "label_mask", "aux_loss"),
}
_HEAD_OPTIONS = ["model", "temperature", "cast_lm_head_to_fp32", "outputs"]
_WRITTEN_FOR = "1.21"


def trl_utils() -> Any:
    """TRL's helpers. A user of `patch` has TRL; `from rlkern import *` must not need it."""
    return import_module("trl.trainer.utils")


def moved(what: str) -> RuntimeError:
    return RuntimeError(
        f"rlkern.patch was written for TRL {_WRITTEN_FOR}, and in TRL {version('trl')} {what}"
    )


def trl_class(trainer: Any) -> type:
    """The TRL trainer that this one is or extends. It must call the fused head as TRL 1.21 does."""
    bases = [base for base in type(trainer).__mro__ if base.__module__.startswith("trl.")]
    kind = next((base for base in bases if base.__name__ in SUMMARIES), None)
    if kind is None:
        raise TypeError(
            f"trainer must be one of {', '.join(SUMMARIES)}, not {type(trainer).__name__}"
        )
    if kind.__name__ == DISTILLATION:
        return kind
    output, add = (
        getattr(trl_utils(), name, None) for name in ("FusedCausalLMOutput", "add_fused_lm_head")
    )
    if output is None or add is None:
        raise moved("there is no fused LM head to replace")
    if list(inspect.signature(add).parameters) != _HEAD_OPTIONS:
        raise moved("the fused LM head has other options")
    if missing := _FIELDS - {field.name for field in fields(output)}:
        raise moved(f"the fused LM head's output has no {sorted(missing)}")
    if "fused_lm_head=True" not in inspect.getsource(kind):
        raise moved(f"{kind.__name__} does not call the fused LM head")
    return kind


def not_stock(trainer: Any, kind: type, *methods: str) -> str | None:
    """Why these methods may not do what rlkern has read in them; None if they are TRL 1.21's."""
    if version("trl").split(".")[:2] != _WRITTEN_FOR.split("."):
        return f"rlkern has checked that only against TRL {_WRITTEN_FOR}"
    for name in methods:
        if name in vars(trainer) or getattr(type(trainer), name) is not getattr(kind, name):
            return f"the trainer has its own {name}"
    return None


def causal_lm(model: Any) -> Any:
    """The transformers model inside DDP, DeepSpeed and PEFT, which has TRL's fused head."""
    return unwrap(getattr(model, "module", model))
