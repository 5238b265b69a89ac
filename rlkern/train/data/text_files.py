"""JSONL, JSON, CSV and TSV. `datasets` would infer types here, and so read 007 as 7."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, BinaryIO

from rlkern.options import InputError
from rlkern.train.data.header import make_row
from rlkern.train.data.prompts import PROMPTS
from rlkern.train.data.row import DECODER, Row, parse_json

COMPRESSED = (".gz", ".bz2", ".zst")

_Record = tuple[int, list[str]]  # the number of its last line, and its cells

_WRAPPERS = ("data", "rows", "records", "examples", "items", "instances", "questions")
_NOT_SPACE = re.compile(r"\S")
_COLUMN_NAME = re.compile(r"[^\W\d][\w .()/-]{0,40}")
_TITLE_LINES = 10
_SAMPLE = 200_000  # the bytes that show a table's encoding
_CODE_PAGES = [
    *(f"cp{n}" for n in range(1250, 1257)),
    "mac_roman",
    "cp932",
    "gb18030",
    "cp949",
    "big5",
]


def _open(path: str) -> BinaryIO:
    if not path.endswith(COMPRESSED):
        return open(path, "rb")
    from pyarrow import input_stream

    return input_stream(path)


def _lines(path: str, encoding: str) -> Iterator[str]:
    try:
        with io.TextIOWrapper(_open(path), encoding) as file:
            yield from file
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise InputError(
            f"{path}: the bytes {near!r} are not {error.encoding.upper()}; save it as UTF-8"
        ) from None


def _documents(path: str, text: str) -> Iterator[tuple[str, Any]]:
    """JSON values that follow one another, each on any number of lines."""
    start, end, line = 0, 0, 1
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: not valid JSON ({error})") from None
        yield f"{path}, line {line}", value


def _json_values(path: str) -> Iterator[tuple[str, Any]]:
    with _open(path) as file:
        lines = _lines(path, json.detect_encoding(file.read(4)))
    for number, line in enumerate(lines, 1):
        if not line.isspace():
            bare = line.strip()
            if bare[0] != "{" or bare[-1] != "}":  # not JSONL, which has an object a line
                yield from _documents(path, "".join(chain(["\n" * (number - 1), line], lines)))
                return
            place = f"{path}, line {number}"
            yield place, parse_json(line, place)


def _listed_rows(document: Any) -> list[Any] | None:
    """The rows of a file that is one list, or one object such as {"data": [...]}."""
    if isinstance(document, dict) and not any(name.lower() in PROMPTS for name in document):
        lists = [
            value
            for name, value in document.items()
            if name.lower() in _WRAPPERS and isinstance(value, list)
        ]
        document = lists[0] if len(lists) == 1 else None
    return document if isinstance(document, list) else None


def json_rows(path: str) -> Iterator[Row]:
    values = _json_values(path)
    first = list(islice(values, 2))
    items: Iterable[tuple[str, Any]] = chain(first, values)
    if len(first) == 1 and (listed := _listed_rows(first[0][1])) is not None:
        items = ((f"{path}, row {number}", item) for number, item in enumerate(listed, 1))
    for place, item in items:
        if not isinstance(item, dict):
            raise InputError(f"{place}: a row must be a JSON object")
        yield make_row(place, tuple(item), item.values())


def _table_encoding(path: str) -> str:
    """Excel saves UTF-8, UTF-16 or the computer's own code page, which the file does not name."""
    with _open(path) as file:
        start = file.read(_SAMPLE)
    named = json.detect_encoding(start)
    text = codecs.getincrementaldecoder(named)("replace").decode(start)
    # Bad bytes among UTF-8's own characters are damage, which `_lines` reports.
    if named != "utf-8" or 2 * text.count("\ufffd") <= len(re.findall("[^\0-\x7f]", text)):
        return named
    import chardet

    evidence = b"\n".join(line for line in start.splitlines() if not line.isascii())
    options: Any = {
        "include_encodings": _CODE_PAGES,
        "ignore_threshold": True,
        "prefer_superset": True,
    }
    guesses: list[Any] = [
        guess for guess in chardet.detect_all(evidence, **options) if guess["encoding"]
    ]
    # A guess must be ahead of every other that would give another text. It must be plausible
    # too, and another script than the Latin one shows in whole words, so it needs more.
    best = guesses[0]["confidence"] if guesses else 0
    close = [guess["encoding"] for guess in guesses if guess["confidence"] >= 0.9 * best]
    needed = 0.016 if {"Windows-1250", "Windows-1252", "MacRoman"} & set(close) else 0.06
    if best < needed or len({evidence.decode(name, "replace") for name in close}) > 1:
        raise InputError(
            f'{path}: it is not UTF-8, and its code page is unclear; save it as "CSV UTF-8"'
        )
    return str(close[0])


def _delimiter(line: str) -> str:
    return max(",;\t", key=line.count)


def _header_index(lines: list[str]) -> int:
    """The first line that is not blank, unless it is a title: one cell above a row of names."""
    first = None
    for index, line in enumerate(lines):
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=_delimiter(line)), [])]
        if not any(cells):
            continue
        first = index if first is None else first
        if any(cells[1:]):
            return index if all(map(_COLUMN_NAME.fullmatch, filter(None, cells))) else first
        if cells[0].lower() in (*PROMPTS, "text", "contents"):  # the header of a single column
            return index
    return first or 0


def _records(path: str, lines: Iterable[str], delimiter: str, skipped: int) -> Iterator[_Record]:
    raw: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            raw.append(line)
            yield line

    reader = csv.reader(noted(), delimiter=delimiter, strict=True, skipinitialspace=True)
    indent, padded = f"{delimiter}  ", None
    try:
        for cells in reader:
            text = delimiter + "".join(raw)
            if padded is None:
                padded = f"{delimiter} " in text
            elif not padded and indent in text:  # spaces that align no columns are indentation
                spaced = next(csv.reader(raw, delimiter=delimiter))
                if list(map(str.strip, spaced)) == list(map(str.strip, cells)):
                    cells = spaced
            yield skipped + reader.line_num, cells
            raw.clear()
    except csv.Error as error:
        line = skipped + reader.line_num - len(raw) + 1
        raise InputError(f"{path}, line {line}: not valid CSV ({error})") from None


def _tab_records(path: str, lines: list[str], skipped: int) -> list[_Record]:
    """Most programs write TSV with no quoting, where a quote that starts a cell is only text.

    Such a file has a whole row on each line, and reading it as quoted would fail or join rows.
    """
    whole = len({line.count("\t") for line in lines if line.strip()}) == 1
    try:
        quoted = list(_records(path, lines, "\t", skipped))
        widths = {len(cells) for _, cells in quoted if any(map(str.strip, cells))}
        if not whole or (len(quoted) == len(lines) and len(widths) == 1):
            return quoted
    except InputError:
        if not whole:
            raise
    return [(n, line.rstrip("\n").split("\t")) for n, line in enumerate(lines, skipped + 1)]


def table_rows(path: str) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # the limit on a value applies only once it is used
    rest = _lines(path, _table_encoding(path))
    top: list[str] = []
    for line in rest:
        top.append(line)
        if not line.isspace():
            break
    top += islice(rest, _TITLE_LINES)
    if not top:
        return
    skipped = _header_index(top)
    lines, delimiter = chain(top[skipped:], rest), _delimiter(top[skipped])
    records = (
        iter(_tab_records(path, list(lines), skipped))
        if delimiter == "\t"
        else _records(path, lines, delimiter, skipped)
    )
    header = next((cells for _, cells in records if any(map(str.strip, cells))), [])
    names, width = tuple(header), len(header)
    for number, cells in records:
        if not any(map(str.strip, cells)) or cells == header:
            continue
        place = f"{path}, line {number}"
        if len(cells) != width:
            if any(map(str.strip, cells[width:])):
                raise InputError(
                    f"{place}: {len(cells)} cells, but the header has {width}; "
                    f"put quotes around values that hold {delimiter!r}"
                )
            cells += [""] * (width - len(cells))
        yield make_row(place, names, cells, delimiter)
