"""A row of data that knows where it came from, and the checked ways to read its values."""

import json
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from rlkern.options import InputError

MAX_CHARACTERS = 100_000  # in one value
ABSENT: Any = object()

_SURROGATE = re.compile("[\ud800-\udfff]")
_DECIMAL_COMMA = re.compile(r"-?\d[\d.]*,\d+")
# A list of messages, in JSON's spelling or Python's. Other JSON may be a reply's own text.
MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{(?=[^}]*["'](?:role|from|content)["']\s*:)"""
    r"""(?=.*["'](?:role|from)["']\s*:)(?=.*["'](?:content|value|tool_calls)["']\s*:)""",
    re.DOTALL,
)


class Unusable(InputError):
    """A row that is well formed but teaches nothing, such as one whose answer is empty."""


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


DECODER = json.JSONDecoder(parse_float=_WrittenFloat, parse_constant=lambda _: None)


def parse_json(text: str, place: str) -> Any:
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not valid JSON ({error})") from None


@dataclass(slots=True)
class Row:
    """One record of a data set, with its place for error messages.

    A name may be dotted, as in `reward_model.ground_truth`, to reach into an object.
    A method that takes several names reads the first of those columns that the row has.
    """

    place: str  # such as "train.jsonl, line 7"
    values: dict[str, Any]  # by lower-case column name; JSON's types only
    delimiter: str = ""  # of the table that the row is from, where every cell is text
    mapped: Collection[str] = ()  # the names that --columns set, which win over other names
    given: dict[str, Any] | None = None  # names and values as given, where `values` differs
    null_filled: bool = False  # Arrow gives each object the keys of every other row, as nulls
    notations: Collection[str] = ()  # how the file as a whole may be naming the right choice

    @property
    def columns(self) -> dict[str, Any]:
        """What a reward function gets: each column by its name as written, and in lower case."""
        return self.values | (self.given or {})

    def unusable(self, problem: str) -> Unusable:
        return Unusable(f"{self.place}: {problem}")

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

    def filled(self, *names: str) -> str | None:
        """The first of these names whose value is not null, an empty text or an empty list."""
        for name in self._preferred(names):
            if self.get(name) not in (None, "", []):
                return name
        return None

    def text(self, *names: str) -> str:
        """Text, or a number as it was written."""
        return self.checked(*self.first(names))

    def number(self, name: str) -> float:
        return self.checked_number(*self.first([name]))

    def checked_number(self, name: str, value: Any) -> float:
        text = self.checked(name, value)
        with suppress(ValueError):
            if math.isfinite(number := float(text)):
                return number
        raise self.error(f"{name!r} must be a number, not {text[:40]!r}")

    def texts(self, *names: str) -> list[str]:
        """A list of one text or more. A single text counts as a list of one."""
        name, value = self.first(names)
        if self.delimiter and isinstance(value, str) and value.lstrip().startswith("["):
            value = self.items(name)
        values = value if isinstance(value, list) else [value]
        return [self.checked(name, one) for one in values or [None]]

    def prompt(self, *names: str) -> str | tuple[tuple[str, str], ...]:
        """Text, or each message's role and content. `read_prompt` reads all that a model sees."""
        name, value = self.first(names)
        if isinstance(value, str) and MESSAGES_AS_TEXT.match(value):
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
        values = self.parsed(name, values)
        if not isinstance(values, list):
            raise self.error(f"{name!r} must be a list")
        return values

    def parsed(self, name: str, value: Any) -> Any:
        """A list or an object, which may have been stored as JSON text."""
        return parse_json(value, f"{self.place}, {name!r}") if isinstance(value, str) else value

    def checked(self, name: str, value: Any) -> str:
        if isinstance(value, (bool, list, dict)):
            raise self.error(f"{name!r} must be text or a number, not {json.dumps(value)[:60]}")
        text = "" if value is None else str(value).strip()
        if not text:
            raise self.unusable(f"{name!r} is empty")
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
        others, found = ", ".join(map(repr, names[1:])), ", ".join(map(repr, self.values))
        others = others and f", nor {others} (--columns {names[0]}=NAME reads another)"
        return self.error(f"there is no {names[0]!r} column{others}; the columns are {found[:200]}")

    def _preferred(self, names: Sequence[str]) -> Sequence[str]:
        if not self.mapped:
            return names
        return [name for name in names if name in self.mapped] or names

    def first(self, names: Sequence[str]) -> tuple[str, Any]:
        """The first of these names that the row has, even if it is empty, and its value."""
        for name in self._preferred(names):
            if (value := self.get(name, ABSENT)) is not ABSENT:
                return name, value
        raise self.missing(*names)
