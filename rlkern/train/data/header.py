"""Builds rows under lower-case column names."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from rlkern.options import InputError
from rlkern.train.data.row import Row


@lru_cache(maxsize=64)  # the rows of a file share a few headers, and so share the names' memory
def _names(header: tuple[str, ...]) -> tuple[list[str], str | None]:
    names = [name.strip().lower() for name in header]
    return names, next((name for name, n in Counter(names).items() if name and n > 1), None)


def make_row(place: str, header: Iterable[str], cells: Iterable[Any], delimiter: str = "") -> Row:
    names, twice = _names(tuple(header))
    if twice:
        raise InputError(f"{place}: there are two columns named {twice!r}")
    values = dict(zip(names, cells, strict=False))
    values.pop("", None)
    return Row(place, values, delimiter)
