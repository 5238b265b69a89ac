"""Serves TRL's DistillationTrainer, which runs the models' backbones and then a loss of its own."""

import inspect
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rlkern.head.checks import IGNORE_INDEX
from rlkern.integrations.trl.handle import Patch
from rlkern.integrations.trl.scoring import Scorer
from rlkern.integrations.trl.seams import causal_lm, moved, not_stock
from rlkern.kernels.tensors import autocast_dtype
from rlkern.models.padded_batch import packed_pass
from rlkern.ops import distill_loss
from rlkern.options import InputError

_MODULE, _LOSS = "trl.trainer.distillation_trainer", "_chunked_divergence_loss"


class Backbone(Scorer):
    """The student or a teacher. TRL multiplies by the head's weight itself, so it always fuses."""

    def install(self, handle: Patch) -> None:
        self.model = causal_lm(self.root)

    def fuses(self, model: Any, call: Any, device: torch.device) -> bool:
        return True

    def packed_states(self, ids: Tensor, real: Tensor, kept: int) -> Tensor | None:
        """The states that predict the last `kept` tokens; None if the batch must run padded."""
        wanted = real.bool()[:, 1:] & (
            torch.arange(ids.shape[1] - 1, 0, -1, device=ids.device) <= kept
        )
        given = {"input_ids": ids, "attention_mask": real}
        if not (self.packed and self._packs(given, ids[:, 1:].where(wanted, IGNORE_INDEX))):
            return None
        call = partial(self.model.base_model, output_router_logits=False)
        batch = packed_pass(call, self.packed, ids, real, wanted, True)
        return batch.pick(batch.run().last_hidden_state)[:, -kept:]


def _divergence(
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """TRL's loss function. It returns the loss, the sum of the entropies and the token count."""
    # As in TRL, the states decide the dtype. Here both models share the wider one.
    dtypes = [autocast_dtype(states) for states in (student_hidden_states, teacher_hidden_states)]
    dtype = torch.promote_types(*dtypes)

    def cast(tensor: Any, *, head: bool = True) -> Any:
        if tensor is None:
            return None
        tensor = tensor[:vocab_size] if head and vocab_size else tensor
        return tensor if autocast_dtype(tensor) == dtype else tensor.to(dtype)

    loss, _, metrics = distill_loss(
        cast(student_hidden_states, head=False),
        cast(student_lm_head_weight),
        cast(teacher_hidden_states, head=False),
        cast(teacher_lm_head_weight),
        completion_mask != 0,
        beta=beta,
        normalizer=num_items_in_batch,
        bias=cast(student_lm_head_bias),
        teacher_bias=cast(teacher_lm_head_bias),
        logit_scale=student_logit_scale,
        teacher_logit_scale=teacher_logit_scale,
        softcap=student_final_logit_softcapping,
        teacher_softcap=teacher_final_logit_softcapping,
        temperature=temperature,
        **options,
    )
    return loss, metrics["entropy"] * metrics["num_tokens"], metrics["num_tokens"]


def backbones(trainer: Any, **options: Any) -> list[Scorer]:
    """The student's, and then each distinct teacher's. `options` are those of a `Scorer`."""
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise InputError("patch does not serve a DistillationTrainer under DeepSpeed or FSDP")
    theirs = getattr(import_module(_MODULE), _LOSS, None)
    ours = list(inspect.signature(_divergence).parameters)[:-1]
    if not theirs or list(inspect.signature(theirs).parameters) != ours:
        raise moved(f"DistillationTrainer has another {_LOSS}")
    teachers = map(trainer.accelerator.unwrap_model, dict.fromkeys(trainer.teacher_models.values()))
    return [Backbone(model, None, entropy=False, **options) for model in (trainer.model, *teachers)]


def install(trainer: Any, handle: Patch, models: list[Any]) -> str | None:
    """Returns why the models cannot run packed, if they cannot."""
    module, student = import_module(_MODULE), models[0]
    loss = partial(_divergence, memory_budget=student.memory_budget, backend=student.backend)

    def compute_loss(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with Patch() as during:  # the function is a global, which other trainers share
            during.replace(module, _LOSS, loss)
            return stock(*args, **kwargs)

    def states(
        stock: Callable[..., Tensor], model: Any, ids: Tensor, real: Tensor, kept: int, images: Any
    ) -> Tensor:
        backbone = next((x for x in models if x.model is causal_lm(model)), None)
        with trainer.accelerator.autocast():
            found = backbone.packed_states(ids, real, kept) if backbone and not images else None
        return stock(model, ids, real, kept, images) if found is None else found

    handle.wrap(trainer, "_compute_loss", compute_loss)
    if not (reason := not_stock(trainer, module.DistillationTrainer, "_get_last_hidden_state")):
        handle.wrap(trainer, "_get_last_hidden_state", states)
    return reason
