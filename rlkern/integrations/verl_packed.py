"""Importing this gives verl's fused path rlkern's packed pass and head. Name it as `external_lib`.

verl already leaves out padding. This also runs a prefix that a micro-batch's rows share once.
"""

import warnings
from functools import wraps
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers.modeling_outputs import BaseModelOutputWithPast
from verl.models.transformers import dense_common
from verl.utils.ulysses import get_ulysses_sequence_parallel_world_size

from rlkern.models.forward import PackedModel
from rlkern.models.packing import take
from rlkern.models.padded_batch import packed_form
from rlkern.models.padding import on_device
from rlkern.models.prefixes import Tokens

import_module("rlkern.integrations.verl_head")
_verl_body = dense_common.forward_base_model


def _packed_form(model: Any, device: torch.device) -> PackedModel | str:
    if get_ulysses_sequence_parallel_world_size() > 1:
        return "its sequences are split over ranks"
    for module in model.modules():
        if isinstance(module, FullyShardedDataParallel):
            return "it runs under FSDP1; set strategy=fsdp2"
        if isinstance(module, nn.Dropout) and module.training and module.p:
            return "it trains with dropout"
    return packed_form(model, device, lambda **inputs: (model.model(**inputs).last_hidden_state,))


def _sequences(
    ids: Tensor, positions: Tensor | None, mask: Tensor | None
) -> tuple[list[Tokens], np.ndarray] | None:
    """The batch's sequences, and which of its tokens are real; None if they are not plain ones.

    With a mask, each row is one sequence. Without, a sequence starts wherever the position is 0.
    """
    given = ids, positions, torch.ones_like(ids) if mask is None else mask
    if any(x is None or x.shape != ids.shape for x in given):
        return None
    tokens, places, kept = torch.stack([x.long() for x in given if x is not None]).cpu().numpy()
    real = kept.astype(bool)
    starts = real.cumsum(1) == 1
    if mask is None:
        starts |= places == 0
    cuts = np.flatnonzero(starts[real])[1:]
    if not all((part == np.arange(len(part))).all() for part in np.split(places[real], cuts)):
        return None
    return [tuple(part.tolist()) for part in np.split(tokens[real], cuts)], real


@wraps(_verl_body)
def _body(model: Any, **inputs: Any) -> Any:
    if (ids := inputs.get("input_ids")) is None:
        return _verl_body(model, **inputs)
    packed = _packed_form(model, ids.device)  # every rank probes together, whatever its batch
    if isinstance(packed, str):
        warnings.warn(f"rlkern does not pack this model, because {packed}", stacklevel=1)
        return _verl_body(model, **inputs)
    given = {name for name, value in inputs.items() if value is not None and value is not False}
    found = None
    if given - {"attention_mask"} == {"input_ids", "position_ids"}:
        found = _sequences(ids, inputs["position_ids"], inputs.get("attention_mask"))
    if found is None:
        return _verl_body(model, **inputs)
    sequences, real = found
    arguments, paths = packed.pack(sequences, list(map(len, sequences)), ids.device)
    rows = np.zeros(real.shape, np.int64)
    rows[real] = np.concatenate(paths)
    hidden: Any = take(packed.hidden(*arguments), on_device(rows, ids.device))
    return BaseModelOutputWithPast(hidden)


dense_common.forward_base_model = _body
