"""A row of data that knows where it came from, and the checked ways to read its values."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from rlkern.models.text import Prompt
from rlkern.options import InputError

MAX_CHARACTERS = 100_000  # in one value
ABSENT: Any = object()

_SURROGATE = re.compile("[\ud800-\udfff]")
_DECIMAL_COMMA = re.compile(r"-?\d[\d.]*,\d+")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']""")


class _WrittenFloat(float):
    """Prints as it was written, so that the answer 1.50 does not become 1.5."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


_DECODER = json.JSONDecoder(parse_float=_WrittenFloat, parse_constant=lambda _: None)


def parse_json(text: str, place: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not valid JSON ({error})") from None


@dataclass(frozen=True, slots=True)
class Row:
    """A name may be dotted, as in `reward_model.ground_truth`, to reach into an object.

    A method that takes several names reads the first of those columns that the row has.
    """

    place: str  # such as "train.jsonl, line 7"
    values: dict[str, Any]  # by lower-case column name; JSON's types only
    delimiter: str = ""  # of the table that the row is from, where every cell is text
    mapped: Collection[str] = ()  # the names that --columns set, which win over other names

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}")

    def get(self, name: str, default: Any = None) -> Any:
        """The value as it stands, unchecked."""
        if name in self.values:
            return self.values[name]
        outer, _, inner = name.rpartition(".")
        holder = self.get(outer) if outer else None
        if isinstance(holder, str) and holder.lstrip().startswith("{"):
            holder = parse_json(holder, f"{self.place}, {outer!r}")
        if not isinstance(holder, dict):
            return default
        return next((value for key, value in holder.items() if key.lower() == inner), default)

    def has(self, *names: str) -> bool:
        return any(self.get(name) not in (None, "") for name in names)

    def text(self, *names: str) -> str:
        """Text, or a number as it was written."""
        return self.checked(*self._first(names))

    def texts(self, *names: str) -> list[str]:
        """A list of one text or more. A single text counts as a list of one."""
        name, value = self._first(names)
        if self.delimiter and isinstance(value, str) and value.lstrip().startswith("["):
            value = self.items(name)
        values = value if isinstance(value, list) else [value]
        return [self.checked(name, one) for one in values or [None]]

    def prompt(self, *names: str) -> Prompt:
        """Text, or the turns of a list of {role, content} messages."""
        name, value = self._first(names)
        if isinstance(value, str) and _MESSAGES.match(value):
            value = self.items(name)
        if not isinstance(value, list):
            return self.checked(name, value)
        if not (value and all(isinstance(turn, dict) for turn in value)):
            raise self.error(f"{name!r} must be text or a list of {{role, content}} messages")
        return tuple(
            (
                self.checked(f"{name}.role", turn.get("role")),
                self.checked(f"{name}.content", turn.get("content")),
            )
            for turn in value
        )

    def items(self, name: str) -> list[Any]:
        """An optional list. In a CSV cell, a list is written as JSON."""
        values = self.get(name) or []
        if isinstance(values, str):
            values = parse_json(values, f"{self.place}, {name!r}")
        if not isinstance(values, list):
            raise self.error(f"{name!r} must be a list")
        return values

    def checked(self, name: str, value: Any) -> str:
        if isinstance(value, (bool, list, dict)):
            raise self.error(f"{name!r} must be text or a number, not {json.dumps(value)[:60]}")
        text = "" if value is None else str(value).strip()
        if not text:
            raise self.error(f"{name!r} is empty")
        if len(text) > MAX_CHARACTERS:
            raise self.error(f"{name!r} is over the limit of {MAX_CHARACTERS} characters")
        if not text.isascii() and _SURROGATE.search(text):
            raise self.error(f"{name!r} holds half of a surrogate pair, which is not text")
        # Spreadsheets that save semicolons also write 1.5 as 1,5.
        if self.delimiter == ";" and _DECIMAL_COMMA.fullmatch(text):
            raise self.error(
                f"{name!r} is {text}, whose comma may be a decimal mark; "
                "write numbers with a decimal point and no thousands separators"
            )
        return text

    def missing(self, *names: str) -> InputError:
        wanted, found = " or ".join(map(repr, names)), ", ".join(map(repr, self.values))
        return self.error(f"there is no {wanted} column; the columns are {found[:200]}")

    def _first(self, names: tuple[str, ...]) -> tuple[str, Any]:
        for name in [name for name in names if name in self.mapped] or names:
            if (value := self.get(name, ABSENT)) is not ABSENT:
                return name, value
        raise self.missing(*names)
