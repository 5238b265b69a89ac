"""Plain Python functions as a model's tools. Only these functions run, never the model's text."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from inspect import isawaitable, signature
from typing import Any, NamedTuple

from transformers.utils import chat_template_utils as schemas

from rlkern.messages import Prompt
from rlkern.options import InputError, RunError
from rlkern.rollout.user_code import name_of

Tool = Callable[..., Any]


class ToolResult(NamedTuple):
    text: str
    failed: bool


@lru_cache(maxsize=256)
def _schema(function: Tool) -> dict[str, Any]:
    try:
        return schemas.get_json_schema(function)
    except (
        schemas.DocstringParsingException,
        schemas.TypeHintParsingException,
        AttributeError,
    ) as error:
        raise InputError(
            f"the tool {name_of(function)} must be a function with type hints, and a docstring "
            f"with an Args section ({error})"
        ) from None


def by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    named = {name_of(tool): tool for tool in tools}
    if len(named) < len(tools):
        raise InputError(f"two tools have the same name: {', '.join(map(name_of, tools))}")
    return named


def with_tools(prompt: Prompt, tools: Sequence[Tool]) -> Prompt:
    """The prompt with each function's schema, unless its row already describes that tool."""
    described = {schema.get("function", schema).get("name") for schema in prompt.tools}
    new = [tool for name, tool in by_name(tools).items() if name not in described]
    if unbound := [name_of(tool) for tool in new if "self" in signature(tool).parameters]:
        raise InputError(f"the tool {unbound[0]} is a method; set self.tools in __init__")
    # The methods of all environments of a class share one schema.
    added = tuple(_schema(getattr(tool, "__func__", tool)) for tool in new)
    return replace(prompt, tools=prompt.tools + added) if added else prompt


def failure(problem: object) -> ToolResult:
    return ToolResult(f"Error: {problem}", True)


def _raised(error: BaseException) -> ToolResult:
    if isinstance(error, RunError):  # an outage, which says nothing about the model
        raise error
    return failure(f"{type(error).__name__}: {error}")


def _returned(value: Any) -> ToolResult:
    as_json = isinstance(value, dict | list)
    text = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True) if as_json else value
    return ToolResult(str(text).encode(errors="replace").decode(), False)


async def _awaited(value: Awaitable[Any]) -> ToolResult:
    try:
        return _returned(await value)
    except (Exception, SystemExit) as error:
        return _raised(error)


def call(
    tools: Mapping[str, Tool], name: Any, arguments: Any
) -> ToolResult | Awaitable[ToolResult]:
    """A tool's result, or whatever went wrong, as text for the model."""
    if not isinstance(name, str) or name not in tools:
        return failure(f"there is no tool {name!r}; the tools are {', '.join(tools)}")
    if not isinstance(arguments, dict):
        return failure("the arguments must be an object")
    try:
        value = tools[name](**arguments)
        return _awaited(value) if isawaitable(value) else _returned(value)
    except (Exception, SystemExit) as error:
        return _raised(error)
