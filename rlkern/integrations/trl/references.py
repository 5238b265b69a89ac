"""Keeps reference log-probs that TRL has precomputed in step with the patched policy."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import gather_object, send_to_device

from rlkern.integrations.trl.handle import Patch
from rlkern.options import InputError

_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps", "ref_logps", "ref_KL_logps")
_ROWS = 2  # that are scored both ways
_TOLERANCE = {True: 1e-4, False: 3e-3}  # relative, by whether the model computes in fp32


def _first_rows(trainer: Any) -> torch.Tensor:
    rows = trainer.train_dataset.select(range(min(_ROWS, len(trainer.train_dataset))))
    batch = send_to_device(trainer.data_collator(list(rows)), trainer.accelerator.device)
    model = trainer.ref_model or trainer._precompute_engine or trainer.model
    return torch.cat([x for x in trainer.compute_ref_log_probs(model, batch) if x is not None])


def watch(trainer: Any, handle: Patch) -> Callable[[], None]:
    """Call this before the head is replaced, and its result afterwards.

    Where TRL's head is not the model's own, such as without a softcap, its references would bias
    every log-ratio of the patched policy. They are then computed again.
    """
    if not getattr(trainer, "precompute_ref_logps", False):
        return lambda: None
    stock, args = _first_rows(trainer), trainer.args

    def again(data: Any, name: str, size: int) -> Any:
        if isinstance(data, dict):
            return {key: again(part, key, size) for key, part in data.items()}
        bare = data.remove_columns([column for column in _COLUMNS if column in data.column_names])
        return trainer._precompute_ref_logps(bare, name, args.precompute_ref_batch_size or size)

    def settle() -> None:
        in_fp32 = trainer.model.dtype == torch.float32 and not (args.bf16 or args.fp16)
        agrees = torch.allclose(_first_rows(trainer), stock, rtol=_TOLERANCE[in_fp32])
        if all(gather_object([agrees])):
            return
        if trainer.state.global_step and trainer.ref_model is None:
            raise InputError("with precompute_ref_log_probs, patch this model before it trains")
        cache_key = f"{trainer._precompute_model_hash}, with rlkern's head"
        handle.replace(trainer, "_precompute_model_hash", cache_key)
        for name in ("train", "eval"):
            if (data := getattr(trainer, f"{name}_dataset")) is not None:
                size = getattr(args, f"per_device_{name}_batch_size")
                handle.replace(trainer, f"{name}_dataset", again(data, name, size))

    return settle
