"""Scalar options and their checks. Each error names the option."""

import math
import pkgutil
import sys
from collections.abc import Callable, Collection
from dataclasses import field
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

BACKENDS = ("torch", "cpu", "triton", "triton-product", "cuda")
SAVE_DTYPES = ("float32", "bfloat16", "float16", "auto")


class InputError(ValueError):
    """A mistake in what the user gave. The command line prints it without a traceback."""


class RunError(RuntimeError):
    """A failure that stops a run cleanly, such as an outage. `--resume` continues after it."""


class DivergedError(RunError):
    """The weights themselves have gone bad, so they must not replace a checkpoint."""


def option(default: Any, text: str, *, free: bool = False) -> Any:
    """A dataclass field that is also a command-line option, with `text` as its help.

    A resumed run may change a `free` one.
    """
    return field(default=default, metadata={"help": text, "free": free})


def check_number(
    name: str,
    value: float,
    *,
    above: float = -math.inf,
    at_least: float = -math.inf,
    below: float = math.inf,
    at_most: float = math.inf,
) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (above < value < below and at_least <= value <= at_most):
        limits = {"above": above, "at least": at_least, "below": below, "at most": at_most}
        wanted = [f"{word} {limit:g}" for word, limit in limits.items() if math.isfinite(limit)]
        raise InputError(f"{name} must be {' and '.join(['finite', *wanted])}, not {value}")


def check_count(name: str, value: int, *, at_least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < at_least:
        raise InputError(f"{name} must be at least {at_least}, not {value}")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def imported(name: str, path: str) -> Callable[..., Any]:
    """The function that `package.module:function` names. The working folder is searched last."""
    if "" not in sys.path:
        sys.path.append("")
    try:
        function = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import the {name} {path!r}: {error}") from error
    if not callable(function):
        raise InputError(f"the {name} must be given as module:function, not {path!r}")
    return function


def refuse_unused(name: str, given: bool, loss_type: str) -> None:
    if given:
        raise InputError(f"{name} has no effect with loss_type={loss_type!r}; leave it out")


def did_you_mean(name: str, names: Collection[str]) -> str:
    return "".join(f"; did you mean {near}?" for near in get_close_matches(name, names, n=1))
