"""Reads data files into rows that know where they came from. Values stay as they were written."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlkern.options import InputError

MAX_CHARACTERS = 100_000  # in one value


@dataclass(frozen=True)
class Row:
    place: str  # such as "train.jsonl, line 7"
    values: dict[str, Any]  # by lower-case column name
    semicolons: bool = False  # spreadsheets that save these also write 1.5 as 1,5

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}")

    def has(self, *names: str) -> bool:
        return any(self.values.get(name) not in (None, "") for name in names)

    def text(self, *names: str) -> str:
        """The first of the columns `names` that the row has. It must hold text or a number."""
        name = next((name for name in names if name in self.values), None)
        if name is None:
            wanted, found = " or ".join(map(repr, names)), ", ".join(map(repr, self.values))
            raise self.error(f"there is no {wanted} column; the columns are {found[:200]}")
        return self.checked(name, self.values[name])

    def items(self, name: str) -> list[Any]:
        """An optional list. In a CSV cell, a list is written as JSON."""
        values = self.values.get(name) or []
        values = _parse(values, f"{self.place}, {name!r}") if isinstance(values, str) else values
        if not isinstance(values, list):
            raise self.error(f"{name!r} must be a list")
        return values

    def checked(self, name: str, value: Any) -> str:
        if value is None or (isinstance(value, str) and not value.strip()):
            raise self.error(f"{name!r} is empty")
        if not isinstance(value, str):
            raise self.error(f"{name!r} must be text or a number, not {json.dumps(value)[:60]}")
        if len(value) > MAX_CHARACTERS:
            raise self.error(f"{name!r} is over the limit of {MAX_CHARACTERS} characters")
        if any("\ud800" <= character <= "\udfff" for character in set(value)):
            raise self.error(f"{name!r} holds half of a surrogate pair, which is not text")
        if self.semicolons and re.fullmatch(r"\s*-?\d[\d.]*,\d+\s*", value):
            raise self.error(
                f"{name!r} is {value}, whose comma may be a decimal mark; "
                "write numbers with a decimal point and no thousands separators"
            )
        return value.strip()


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not valid JSON ({error})") from None


def _row(place: str, pairs: list[tuple[str, Any]]) -> Row:
    names = [name.strip().lower() for name, _ in pairs]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{place}: there are two columns named {twice!r}")
    return Row(place, {name: value for name, (_, value) in zip(names, pairs, strict=True) if name})


def _json_rows(path: str, text: str) -> Iterator[Row]:
    if text.lstrip().startswith("["):
        items = [(f"{path}, row {i}", item) for i, item in enumerate(_parse(text, path), 1)]
    else:
        lines = [(f"{path}, line {i}", line) for i, line in enumerate(text.split("\n"), 1)]
        items = [(place, _parse(line, place)) for place, line in lines if line.strip()]
    for place, item in items:
        if not isinstance(item, dict):
            raise InputError(f"{place}: a row must be a JSON object")
        yield _row(place, list(item.items()))


def _table_rows(path: str, text: str) -> Iterator[Row]:
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    header: list[str] = []
    try:
        for cells in reader:
            place = f"{path}, line {reader.line_num}"
            if not any(cell.strip() for cell in cells) or cells == header:
                continue
            if not header:
                header = cells
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{place}: {len(cells)} cells, but the header (the first line) has "
                    f"{len(header)}; put quotes around values that hold {delimiter!r}"
                )
            else:
                row = _row(place, list(zip(header, cells + [""] * len(header), strict=False)))
                yield replace(row, semicolons=delimiter == ";")
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: not valid CSV ({error})") from None


_READERS = {".jsonl": _json_rows, ".json": _json_rows, ".csv": _table_rows, ".tsv": _table_rows}


def read_rows(path: str) -> list[Row]:
    reader = _READERS.get(Path(path).suffix.lower())
    if reader is None:
        raise InputError(f"{path}: a data file's name must end in {', '.join(_READERS)}")
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8; save it as UTF-8") from None
    if not (rows := list(reader(path, text))):
        raise InputError(f"{path}: there are no rows")
    return rows
