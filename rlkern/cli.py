"""The `rlkern` command. A subcommand's libraries load only when it is chosen."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields
from importlib import import_module
from typing import Any, get_args

from rlkern.options import InputError
from rlkern.recipes import RECIPES


def _choose(prog: str, choices: Mapping[str, str], argv: Sequence[str]) -> str:
    listing = "\n".join(f"  {name:12}{text}" for name, text in choices.items())
    parser = argparse.ArgumentParser(
        prog,
        usage=f"{prog} {{{','.join(choices)}}} [options]",
        description=listing,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=list(choices), help=argparse.SUPPRESS)
    return parser.parse_args(argv[:1]).name


def _options(
    prog: str, config: Any, argv: Sequence[str], example: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The fields of the dataclass `config` that `argv` sets."""
    parser = argparse.ArgumentParser(prog, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    for field in fields(config):
        notes = [] if field.default in (None, MISSING) else [f"default: {field.default}"]
        if example and field.name in example:
            notes.append(f"in the example: {example[field.name]}")
        text = field.metadata["help"] + (f" ({'; '.join(notes)})" if notes else "")
        kind = (get_args(field.type) or [field.type])[0]
        parser.add_argument(
            "--" + field.name.replace("_", "-"),
            help=text.replace("%", "%%"),
            required=field.default is MISSING,
            **({"action": "store_true"} if kind is bool else {"type": kind}),  # type: ignore[arg-type]
        )
    return vars(parser.parse_args(argv))


def _train(argv: Sequence[str]) -> None:
    name = _choose("rlkern train", RECIPES, argv)
    from rlkern.train.loop import DivergedError, train
    from rlkern.train.run import Run

    module = import_module(f"rlkern.recipes.{name.replace('-', '_')}")
    given = _options(f"rlkern train {name}", module.Config, argv[1:], module.EXAMPLE)
    if given.get("data") == "":
        raise InputError("--data is empty; leave it out to run the example")
    config = module.Config(**(given if "data" in given else module.EXAMPLE | given))
    run = Run(name, config)
    try:
        train(run, module.Recipe(run, config))
    except DivergedError as error:
        sys.exit(f"rlkern: stopped, because {error}")
    run.accelerator.end_training()


def _tool(name: str) -> Callable[[Sequence[str]], None]:
    def run(argv: Sequence[str]) -> None:
        tool = import_module(f"rlkern.tools.{name}")
        tool.main(tool.Config(**_options(f"rlkern {name}", tool.Config, argv)))

    return run


_COMMANDS = {
    "train": ("train a model with one of the recipes", _train),
    "score": ("measure a file of explanations", _tool("score")),
    "bench": ("time the head against the installed peers", _tool("bench")),
    "doctor": ("say which back ends work here", _tool("doctor")),
}
_TRAIN_LIBRARIES = ("accelerate", "rich", "transformers")


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    name = _choose("rlkern", {name: text for name, (text, _) in _COMMANDS.items()}, argv)
    try:
        _COMMANDS[name][1](argv[1:])
    except InputError as error:
        sys.exit(f"rlkern: {error}")
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in _TRAIN_LIBRARIES:
            raise
        sys.exit(f"rlkern: {error}; in rlkern's folder, run: pip install '.[train]'")
    except KeyboardInterrupt:
        sys.exit(130)
