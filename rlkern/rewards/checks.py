"""Checks the numbers that a user's function returns."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, Literal, overload

from rlkern.options import InputError


@overload
def checked_numbers(
    values: Any,
    count: int,
    name: str,
    *,
    low: float = ...,
    high: float = ...,
    allow_none: Literal[False] = ...,
) -> list[float]: ...
@overload
def checked_numbers(
    values: Any, count: int, name: str, *, low: float = ..., high: float = ..., allow_none: bool
) -> list[float | None]: ...
def checked_numbers(
    values: Any,
    count: int,
    name: str,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    allow_none: bool = False,
) -> list[float] | list[float | None]:
    """`count` finite floats, from a list, array or tensor of numbers, bools or 1-element tensors.

    `name` starts each error, as in "the reward f". With `allow_none`, an item may be None.
    """
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable) or isinstance(values, (str, bytes, Mapping, set)):
        raise InputError(f"{name} must return a list of {count} numbers, not {values!r:.80}")
    items = list(values)
    if len(items) != count:
        raise InputError(f"{name} gave {len(items)} numbers for {count} rows")
    wanted = (
        f"a number from {low:g} to {high:g}" if math.isfinite(high - low) else "a finite number"
    )

    def checked(item: Any) -> float | None:
        number = item.tolist() if hasattr(item, "tolist") else item
        number = number[0] if isinstance(number, list) and len(number) == 1 else number
        if number is None and allow_none:
            return None
        if isinstance(number, Real) and math.isfinite(number) and low <= float(number) <= high:
            return float(number)
        raise InputError(f"{name} gave {number!r:.80}, which is not {wanted}")

    return list(map(checked, items))
