"""JSONL, JSON, CSV and TSV. `datasets` would infer types here, and so read 007 as 7."""

import csv
from collections.abc import Iterator
from itertools import chain

from rlkern.options import InputError
from rlkern.train.data.header import make_row
from rlkern.train.data.row import Row, parse_json


def _lines(path: str) -> Iterator[str]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise InputError(f"{path}: the bytes {near!r} are not UTF-8; save it as UTF-8") from None


def _peek(path: str) -> tuple[str, Iterator[str]]:
    """The first line that is not blank, and all the lines."""
    lines, seen = _lines(path), [""]
    for line in lines:
        seen.append(line)
        if not line.isspace():
            break
    return seen[-1].lstrip(), chain(seen[1:], lines)


def _object_row(place: str, item: object) -> Row:
    if not isinstance(item, dict):
        raise InputError(f"{place}: a row must be a JSON object")
    return make_row(place, tuple(item), item.values())


def json_rows(path: str) -> Iterator[Row]:
    first, lines = _peek(path)
    if first.startswith("["):
        for number, item in enumerate(parse_json("".join(lines), path), 1):
            yield _object_row(f"{path}, row {number}", item)
        return
    for number, line in enumerate(lines, 1):
        if not line.isspace():
            place = f"{path}, line {number}"
            yield _object_row(place, parse_json(line, place))


def table_rows(path: str) -> Iterator[Row]:
    first, lines = _peek(path)
    delimiter = max(",;\t", key=first.count)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    header: list[str] = []
    try:
        for cells in reader:
            place = f"{path}, line {reader.line_num}"
            if not any(map(str.strip, cells)) or cells == header:
                continue
            if not header:
                header = cells
            elif any(map(str.strip, cells[len(header) :])):
                raise InputError(
                    f"{place}: {len(cells)} cells, but the header (the first line) has "
                    f"{len(header)}; put quotes around values that hold {delimiter!r}"
                )
            else:
                yield make_row(
                    place, tuple(header), cells + [""] * (len(header) - len(cells)), delimiter
                )
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: not valid CSV ({error})") from None
