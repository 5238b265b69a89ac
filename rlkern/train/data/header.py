"""Builds rows under lower-case column names, with values of JSON's types."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from rlkern.options import InputError
from rlkern.train.data.row import Row


def plain(value: Any) -> Any:
    """`value` in JSON's types."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and scalars
        return plain(value.tolist())
    return {"bytes": len(value)} if isinstance(value, bytes) else str(value)


@lru_cache(maxsize=64)  # the rows of a file share a few headers, and so share the names' memory
def _names(header: tuple[str, ...]) -> tuple[list[str], list[tuple[str, str]], str | None]:
    """The lower-case names, those that were written otherwise, and one that repeats."""
    names = [name.strip().lower() for name in header]
    cased = [(name.strip(), lower) for name, lower in zip(header, names, strict=True)]
    twice = next((name for name, n in Counter(names).items() if name and n > 1), None)
    return names, [(written, lower) for written, lower in cased if written != lower], twice


def make_row(
    place: str, header: tuple[str, ...], cells: Collection[Any], delimiter: str = ""
) -> Row:
    names, cased, twice = _names(header)
    if twice:
        raise InputError(f"{place}: there are two columns named {twice!r}")
    values = dict(zip(names, cells, strict=False))
    values.pop("", None)
    row = Row(place, values, delimiter)
    if cased:
        row.given = {written: values[lower] for written, lower in cased}
    return row


def python_rows(records: Iterable[Any]) -> Iterator[Row]:
    """Rows of dicts, or of a `datasets.Dataset`. Their `columns` hold the very same objects."""
    if isinstance(records, Mapping):
        names = ", ".join(map(repr, records))[:200]
        raise InputError(f"the data is a dict of {names}; give one split, or a list of rows")
    for number, record in enumerate(records, 1):
        place = f"the data, row {number}"
        if not isinstance(record, Mapping):
            raise InputError(f"{place}: a row must be a dict, not {type(record).__name__}")
        header = tuple(map(str, record))
        row = make_row(place, header, plain(list(record.values())))
        row.given = make_row(place, header, record.values()).columns
        row.null_filled = hasattr(records, "features")
        yield row
