"""Reads a file or a hub data set into rows. Values stay as they were written."""

import re
from collections.abc import Iterator
from pathlib import Path

from rlkern.options import InputError
from rlkern.train.data.arrow import hub_rows, parquet_rows
from rlkern.train.data.row import ABSENT, Row
from rlkern.train.data.text_files import json_rows, table_rows

__all__ = ["Row", "read_rows"]

_READERS = {
    ".jsonl": json_rows,
    ".json": json_rows,
    ".csv": table_rows,
    ".tsv": table_rows,
    ".parquet": parquet_rows,
}
_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+(?::[^:/]+){0,2}")


def _rows(source: str) -> Iterator[Row]:
    path = Path(source).expanduser()
    if path.is_dir():
        raise InputError(f"{source} is a folder; name a data file in it")
    if reader := _READERS.get(path.suffix.lower()):
        return reader(str(path))
    if (name := _HUB_NAME.fullmatch(source)) and not Path(name[1]).is_dir():
        return hub_rows(source)
    problem = "" if path.exists() else "there is no such file; "
    raise InputError(
        f"{source}: {problem}a data file's name must end in {', '.join(_READERS)}, "
        "and a hub name is owner/name[:config][:split]"
    )


def _mapping(columns: str) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for part in filter(str.strip, columns.split(",")):
        name, _, column = map(str.strip, part.lower().partition("="))
        if not (name and column):
            raise InputError(f"columns must be like question=query,answer=gold, not {part!r}")
        if name in mapping:
            raise InputError(f"columns sets {name!r} twice")
        mapping[name] = column
    return mapping


def _mapped(rows: list[Row], mapping: dict[str, str]) -> list[Row]:
    for column in mapping.values():
        if all(row.get(column, ABSENT) is ABSENT for row in rows):
            raise InputError(f"{rows[0].missing(column)} (--columns names it)")
    for row in rows:
        row.values.update({name: row.get(column) for name, column in mapping.items()})
    return [Row(row.place, row.values, row.delimiter, mapping) for row in rows]


def read_rows(source: str, columns: str | None = None) -> list[Row]:
    """`columns`, such as "question=query,answer=gold", says which column to read for a name."""
    mapping = _mapping(columns or "")
    try:
        rows = list(_rows(source))
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None
    if not rows:
        raise InputError(f"{source}: there are no rows")
    return _mapped(rows, mapping) if mapping else rows
