"""LongRoPE row by row.

Such a model rotates all of a sequence's positions differently once the sequence is longer than a
limit. transformers decides by the longest row of the batch, so rows would affect each other.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlkern.models.patching import wrapped


def _limits(model: nn.Module) -> dict[nn.Module, int]:
    return {
        module: module.config.rope_parameters["original_max_position_embeddings"]  # type: ignore
        for module in model.modules()
        if vars(module).get("rope_type") == "longrope"
    }


def rope_limit(model: nn.Module) -> int | None:
    """The longest sequence that has the short rotation; None if the model has only one."""
    return min(_limits(model).values(), default=None)


def _rotate(
    limit: int, long: Tensor, rotary: Any, x: Tensor, position_ids: Tensor, **options: Any
) -> tuple[Tensor, ...]:
    # The module takes the length from the largest position.
    shorts = rotary(x, position_ids.clamp(max=limit - 1), **options)
    longs = rotary(x, nn.functional.pad(position_ids, (0, 1), value=limit), **options)
    chosen = long.to(shorts[0].device)[..., None]
    return tuple(torch.where(chosen, a[:, :-1], b) for a, b in zip(longs, shorts, strict=True))


def rope_by_row(model: nn.Module, long: Tensor | None) -> AbstractContextManager[None]:
    """`long`, [B, L] or [B, 1], marks the tokens whose sequence is over `rope_limit`."""
    limits = {} if long is None else _limits(model)
    return wrapped({module: partial(_rotate, limit, long) for module, limit in limits.items()})  # type: ignore[arg-type]
