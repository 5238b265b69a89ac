"""Command-line options, made from the fields of a dataclass."""

import json
from argparse import (
    SUPPRESS,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    RawDescriptionHelpFormatter,
)
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields
from typing import Any, get_args, get_origin, get_type_hints

from rlkern.options import did_you_mean


def choose(prog: str, choices: Mapping[str, str], argv: Sequence[str]) -> str:
    parser = ArgumentParser(
        prog,
        usage=f"{prog} {{{','.join(choices)}}} [options]",
        description="\n".join(f"  {name:15}{text}" for name, text in choices.items()),
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=list(choices), help=SUPPRESS)
    return parser.parse_args(argv[:1]).name


def kind_of(hint: Any) -> Any:
    """`int` for `int`, `int | None`, `list[int]` or `tuple[int, ...]`; `dict` for any dict."""
    if get_origin(hint) is dict:
        return dict
    return kind_of(get_args(hint)[0]) if get_args(hint) else hint


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ArgumentTypeError(f'{text[:60]} is not a JSON object, such as {{"name": false}}')


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(ArgumentParser):
    """A field that holds a list takes the positional arguments, and one with a tuple repeats."""

    def __init__(
        self, prog: str, config: Any = None, example: Mapping[str, Any] | None = None
    ) -> None:
        self.flags: list[str] = []
        super().__init__(prog, argument_default=SUPPRESS, allow_abbrev=False)
        hints = get_type_hints(config) if config else {}
        for field in fields(config) if config else ():
            notes = [] if field.default in (None, MISSING, ()) else [f"default: {field.default}"]
            if example and field.name in example:
                notes.append(f"in the example: {example[field.name]}")
            text = field.metadata.get("help", "") + (f" ({'; '.join(notes)})" if notes else "")
            text, kind = text.replace("%", "%%"), kind_of(hints[field.name])
            if get_origin(hints[field.name]) is list:
                self.add_argument(field.name, help=text, nargs="+", type=kind)
                continue
            how: Any = {"action": BooleanOptionalAction} if kind is bool else {"type": kind}
            if kind is dict:
                how = {"type": _json_object, "metavar": "JSON"}
            elif get_origin(hints[field.name]) is tuple:
                how |= {"action": "extend", "nargs": "+"}
            required = field.default is MISSING and field.default_factory is MISSING
            self.add_flag(field.name, text, required=required, **how)

    def add_flag(self, name: str, text: str, **how: Any) -> None:
        self.flags += self.add_argument(_flag(name), help=text, **how).option_strings

    def given(self, argv: Sequence[str]) -> dict[str, Any]:
        """The options that `argv` sets."""
        options, rest = self.parse_known_args(argv)
        if rest:
            name = rest[0].partition("=")[0]
            self.error(f"{name} is not an option{did_you_mean(name, self.flags)}")
        return vars(options)

    def error(self, message: str) -> Any:
        """Leaves out the usage, which is a screenful for a recipe."""
        self.exit(2, f"{self.prog}: {message}\n{self.prog} --help lists the options.\n")
