"""`rlkern.patch`: answers the fused-head call that TRL's trainers make on their models."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import fields
from functools import wraps
from importlib import import_module
from importlib.metadata import version
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlkern.head import schedule
from rlkern.head.arguments import prepare
from rlkern.head.checks import IGNORE_INDEX
from rlkern.integrations.trl_shaping import shaped_rewards
from rlkern.kernels.head.contract import Transform
from rlkern.kernels.head.summaries import summary
from rlkern.models.scores import Scores, score_forward
from rlkern.ops import token_logprobs
from rlkern.options import InputError

# What each trainer reads from its policy's output, beside the log-probs and the entropy.
_SUMMARIES = {
    "GRPOTrainer": (),
    "RLOOTrainer": (),
    "DPOTrainer": ("mean_logits", "is_top1"),
    "KTOTrainer": ("mean_logits",),
}
_FIELDS = {
    "log_probs",
    "entropy",
    "mean_logits",
    "is_top1",
    "log_sum_sq_probs",
    "label_mask",
    "aux_loss",
}
_HEAD_OPTIONS = ["model", "temperature", "cast_lm_head_to_fp32", "outputs"]
# TRL's own keywords that its four trainers do not pass; such a call goes to TRL's head.
_OTHER_KEYWORDS = ("shift_labels", "score_ids", "num_items_in_batch", "router_aux_loss_coef")


class Patch:
    """What `patch` changed. It is also a context manager that undoes it on exit."""

    def __init__(self) -> None:
        self.active = True
        self._changes: list[tuple[Any, str, Any, Any]] = []

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self._changes.append((owner, name, vars(owner).get(name), value))
        setattr(owner, name, value)

    def undo(self) -> None:
        # accelerate may have wrapped a replacement since. That one stays, and passes calls on.
        self.active = False
        while self._changes:
            owner, name, before, value = self._changes.pop()
            if vars(owner).get(name) is value:
                delattr(owner, name) if before is None else setattr(owner, name, before)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def _trl() -> Any:
    """TRL's helpers. A user of `patch` has TRL; `from rlkern import *` must not need it."""
    return import_module("trl.trainer.utils")


def _moved(what: str) -> RuntimeError:
    return RuntimeError(
        f"rlkern.patch was written for TRL 1.21, and in TRL {version('trl')} {what}"
    )


def _check_seam(trainer_class: type) -> None:
    output, add = (
        getattr(_trl(), name, None) for name in ("FusedCausalLMOutput", "add_fused_lm_head")
    )
    if output is None or add is None:
        raise _moved("there is no fused LM head to replace")
    if list(inspect.signature(add).parameters) != _HEAD_OPTIONS:
        raise _moved("the fused LM head has other options")
    if missing := _FIELDS - {field.name for field in fields(output)}:
        raise _moved(f"the fused LM head's output has no {sorted(missing)}")
    if "fused_lm_head=True" not in inspect.getsource(trainer_class):
        raise _moved(f"{trainer_class.__name__} does not call the fused LM head")


def _fused_output(
    model: Any,
    run: Callable[[], Any],
    labels: Tensor,
    support: Tensor | None,
    summaries: tuple[str, ...] | None,
    *,
    entropy: bool,
    float32: bool,
    temperature: float,
    memory_budget: int | None,
    backend: str,
) -> Any:
    options: dict[str, Any] = {"temperature": temperature, "backend": backend}
    targets = pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
    ids = None if support is None else pad(support[:, 1:], (0, 0, 0, 1), value=-1)

    def placed(device: torch.device) -> tuple[Tensor, Tensor | None]:
        return targets.to(device), None if ids is None else ids.to(device)

    def from_hidden(hidden: Tensor, weight: Tensor, **head: Any) -> Scores:
        local_targets, local_ids = placed(hidden.device)
        with torch.autocast(hidden.device.type, enabled=False) if float32 else nullcontext():
            hidden = hidden.float() if float32 else hidden
            head |= {"memory_budget": memory_budget, **options}
            inputs, args = prepare(hidden, weight, local_targets, None, **head)
            args = args._replace(entropy_grad=entropy, summaries=summaries)
            outputs = schedule.scores(inputs, args, local_ids)
        extra.update({name: outputs[name] for name in summaries or ()})
        return outputs["logprobs"], outputs["entropy"] if entropy else None

    def from_logits(logits: Tensor) -> Scores:
        local_targets, local_ids = placed(logits.device)
        transform = Transform.of(1, None, temperature)
        for name in summaries or ():
            found = summary(name, logits.detach().flatten(0, 1), local_targets.flatten(), transform)
            extra[name] = found.view(targets.shape).where(local_targets >= 0, 0)
        return token_logprobs(logits, local_targets, entropy=entropy, support=local_ids, **options)

    extra: dict[str, Tensor] = {}
    (logprobs, entropies), output = score_forward(
        model, run, from_hidden, from_logits, cast_only=float32
    )
    assert logprobs is not None
    scored = targets[:, :-1].to(logprobs.device) != IGNORE_INDEX
    if "is_top1" in extra:
        extra["is_top1"] = extra["is_top1"].bool()
    per_token = {"log_probs": logprobs, "entropy": entropies, **extra}
    loss, aux_loss = -logprobs.sum() / scored.sum().clamp(min=1), getattr(output, "aux_loss", None)
    if aux_loss is not None:
        aux_loss = torch.as_tensor(aux_loss, dtype=loss.dtype, device=loss.device)
        loss = loss + getattr(model.config.get_text_config(), "router_aux_loss_coef", 0) * aux_loss
    kept = {name: value[:, :-1] for name, value in per_token.items() if value is not None}
    return _trl().FusedCausalLMOutput(loss=loss, label_mask=scored, aux_loss=aux_loss, **kept)


def _patch_model(
    handle: Patch, model: Any, summaries: tuple[str, ...] | None, **options: Any
) -> None:
    model = getattr(model, "module", model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if "forward" not in vars(model):
        raise _moved(f"{type(model).__name__} was given no fused LM head")
    stock, identity = model.forward, id(model)

    @wraps(type(model).forward)  # `generate` checks its keywords against the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # TRL's forward is bound to the original's weights, so a deep copy must not use it.
        original = id(self) == identity
        plain = stock if original else MethodType(type(self).forward, self)
        theirs = any(kwargs.get(name) is not None for name in _OTHER_KEYWORDS)
        if not kwargs.get("fused_lm_head") or (original and (theirs or not handle.active)):
            return plain(*args, **kwargs)
        if theirs:
            raise InputError(
                f"a copy of a patched model takes none of {', '.join(_OTHER_KEYWORDS)}"
            )
        labels, support = kwargs.pop("labels"), kwargs.pop("support_ids", None)
        del kwargs["fused_lm_head"]
        kwargs["use_cache"] = False
        return _fused_output(
            self, lambda: plain(*args, **kwargs), labels, support, summaries, **options
        )

    handle.replace(model, "forward", MethodType(forward, model))


def patch(
    trainer: Any,
    *,
    t2t: bool | Mapping[str, Any] = False,
    memory_budget: int | None = None,
    backend: str = "auto",
) -> Patch:
    """Makes a TRL GRPO, RLOO, DPO or KTO trainer score tokens with rlkern. Its losses stay TRL's.

    With `t2t`, a GRPOTrainer's first reward, which must be 0, 1 or None, gets T2T's length
    shaping. A mapping sets `alpha`, `min_length` or `reward` (another reward's index or name).
    """
    bases = [base for base in type(trainer).__mro__ if base.__module__.startswith("trl.")]
    kind = next((base for base in bases if base.__name__ in _SUMMARIES), None)
    if kind is None:
        raise TypeError(
            f"trainer must be one of {', '.join(_SUMMARIES)}, not {type(trainer).__name__}"
        )
    if "_rlkern_patch" in vars(trainer):
        raise InputError("trainer is already patched; call .undo() on the first patch")
    _check_seam(kind)
    if t2t is not False and kind.__name__ != "GRPOTrainer":
        raise InputError(f"t2t needs a GRPOTrainer, not a {kind.__name__}")
    if t2t is not False and not {"_generate", "_calculate_rewards"} <= set(dir(trainer)):
        raise _moved("GRPOTrainer has no _generate or no _calculate_rewards")
    options = {
        "temperature": trainer.temperature
        if kind.__name__ in ("GRPOTrainer", "RLOOTrainer")
        else 1.0,
        "float32": getattr(trainer.args, "cast_lm_head_to_fp32", False),
        "memory_budget": memory_budget,
        "backend": backend,
    }
    summaries = _SUMMARIES[kind.__name__] + ("log_sum_sq_probs",) * getattr(
        trainer, "use_weighting", False
    )
    handle = Patch()
    try:
        if t2t is not False:
            for name, method in shaped_rewards(trainer, **({} if t2t is True else t2t)).items():
                handle.replace(trainer, name, method)
        _patch_model(handle, trainer.model, summaries or None, entropy=True, **options)
        if trainer.ref_model is not None:
            _patch_model(
                handle, trainer.ref_model, () if summaries else None, entropy=False, **options
            )
    except BaseException:
        handle.undo()
        raise
    handle.replace(trainer, "_rlkern_patch", handle)
    return handle
