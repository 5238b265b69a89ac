"""Command-line options, made from the fields of a dataclass."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, RawDescriptionHelpFormatter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from difflib import get_close_matches
from typing import Any, get_args, get_origin


def choose(prog: str, choices: Mapping[str, str], argv: Sequence[str]) -> str:
    parser = ArgumentParser(
        prog,
        usage=f"{prog} {{{','.join(choices)}}} [options]",
        description="\n".join(f"  {name:12}{text}" for name, text in choices.items()),
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=list(choices), help=SUPPRESS)
    return parser.parse_args(argv[:1]).name


def kind_of(field: Field[Any]) -> Any:
    """`int` for a field of `int`, `int | None` or `list[int]`."""
    return (get_args(field.type) or [field.type])[0]


def did_you_mean(name: str, names: Collection[str]) -> str:
    return "".join(f"; did you mean {near}?" for near in get_close_matches(name, names, n=1))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(ArgumentParser):
    """A field that holds a list takes the positional arguments."""

    def __init__(self, prog: str, config: Any, example: Mapping[str, Any] | None = None) -> None:
        self.flags: list[str] = []
        super().__init__(prog, argument_default=SUPPRESS, allow_abbrev=False)
        for field in fields(config):
            notes = [] if field.default in (None, MISSING) else [f"default: {field.default}"]
            if example and field.name in example:
                notes.append(f"in the example: {example[field.name]}")
            text = field.metadata["help"] + (f" ({'; '.join(notes)})" if notes else "")
            text, kind = text.replace("%", "%%"), kind_of(field)
            if get_origin(field.type) is list:
                self.add_argument(field.name, help=text, nargs="+", type=kind)
                continue
            how: Any = {"action": BooleanOptionalAction} if kind is bool else {"type": kind}
            self.add_flag(field.name, text, required=field.default is MISSING, **how)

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
