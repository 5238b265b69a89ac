"""The `rlkern` command. A subcommand's libraries load only when it is chosen."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from rlkern.cli.arguments import Parser, choose
from rlkern.options import InputError, RunError


def _train(argv: Sequence[str]) -> None:
    import_module("rlkern.cli.train").main(argv)


def _tool(name: str, module: str = "") -> Callable[[Sequence[str]], None]:
    def run(argv: Sequence[str]) -> None:
        tool = import_module(f"rlkern.cli.{module or name}")
        tool.main(tool.Config(**Parser(f"rlkern {name}", tool.Config).given(argv)))

    return run


def _bench(argv: Sequence[str]) -> None:
    if list(argv[:1]) == ["step"]:
        _tool("bench step", "bench.step")(argv[1:])
    else:
        _tool("bench")(argv)


_COMMANDS = {
    "train": ("train a model with one of the recipes", _train),
    "eval": ("measure a model's pass@k on problems with known answers", _tool("eval", "evaluate")),
    "score": ("measure a file of explanations", _tool("score")),
    "report": ("compare runs on one HTML page", _tool("report")),
    "bench": ("time the head against its peers; `bench step` times TRL, stock and patched", _bench),
    "tune": ("choose the head's fastest kernels on this GPU", _tool("tune")),
    "doctor": ("say which back ends work here", _tool("doctor")),
}
# The extra that installs each optional module.
EXTRAS = {
    "accelerate": "train",
    "bm25s": "train",
    "chardet": "train",
    "datasets": "train",
    "faiss": "dense",
    "filelock": "train",
    "httpx": "train",
    "jinja2": "train",
    "latex2sympy2_extended": "train",
    "math_verify": "train",
    "numpy": "train",
    "peft": "train",
    "pyarrow": "train",
    "pydantic": "train",
    "rich": "train",
    "safetensors": "train",
    "tenacity": "train",
    "transformers": "train",
    "yaml": "train",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    name = choose("rlkern", {name: text for name, (text, _) in _COMMANDS.items()}, argv)
    try:
        _COMMANDS[name][1](argv[1:])
    except InputError as error:
        sys.exit(f"rlkern: {error}")
    except RunError as error:
        sys.exit(f"rlkern: stopped, because {error}")
    except ModuleNotFoundError as error:
        if not (extra := EXTRAS.get(str(error.name).partition(".")[0])):
            raise
        sys.exit(f"rlkern: {error}; in rlkern's folder, run: pip install '.[{extra}]'")
    except KeyboardInterrupt:
        sys.exit(130)
