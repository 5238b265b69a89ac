"""Turns a column into the messages that chat templates take, from each way of storing them."""

import json
import re
from typing import Any

from rlkern.messages import Message
from rlkern.options import InputError
from rlkern.train.data.row import MESSAGES_AS_TEXT, Row

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_MESSAGE_AS_TEXT = re.compile(r'\s*\{\s*"(?:role|from)"\s*:.*"(?:content|value)"\s*:', re.DOTALL)
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_BEFORE_TEXT = re.compile(r"\A(?:\s*\n)?(?: (?=\S))?")  # blank lines, and a space that only joins


def not_text(row: Row, what: str) -> InputError:
    return row.error(
        f"{what}, and this trainer reads only text; for images, video or audio, "
        "train with TRL and speed it up with rlkern.patch(trainer)"
    )


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Removes null keys, such as those that Arrow adds to give every row the same fields."""
    if isinstance(value, list):
        return [without_nulls(item, keep) for item in value]
    if isinstance(value, dict):
        kept = (key for key in value if value[key] is not None or key in keep)
        return {key: without_nulls(value[key], keep) for key in kept}
    return value


def trimmed(reply: str) -> str:
    """A reply without the blank space around it, but with its first line's indentation."""
    return _BEFORE_TEXT.sub("", reply.rstrip(), count=1)


def _object(row: Row, name: str, value: Any) -> dict[str, Any]:
    if not isinstance(found := row.parsed(name, value), dict):
        raise row.error(f"{name!r} must hold objects, not {json.dumps(found)[:60]}")
    return found


def _objects(row: Row, name: str, value: Any) -> list[dict[str, Any]]:
    found = row.parsed(name, value)
    return [_object(row, name, one) for one in (found if isinstance(found, list) else [found])]


def read_tools(row: Row) -> tuple[dict[str, Any], ...]:
    older = ("functions",) if "messages" in row.values else ()  # OpenAI's earlier name
    if not (name := row.filled("tools", *older)):
        return ()
    value = row.get(name)
    filled = row.null_filled and isinstance(value, list) and isinstance(value[0], dict)
    # These are the only places where a JSON schema can mean a null.
    return tuple(without_nulls(_objects(row, name, value), () if filled else ("default", "const")))


def read_template_kwargs(row: Row) -> dict[str, Any]:
    name = row.filled("chat_template_kwargs")
    return without_nulls(_object(row, name, row.get(name))) if name else {}


def _tool_call(row: Row, name: str, call: dict[str, Any]) -> dict[str, Any]:
    """In transformers' form, whose arguments are an object, where OpenAI's are JSON text."""
    call = {key: value for key, value in call.items() if value is not None}
    if "function" not in call:
        call["function"] = {key: call.pop(key) for key in ("name", "arguments") if key in call}
    function = _object(row, name, call["function"])
    stored = function.get("arguments") or {}
    arguments = _object(row, f"{name}.arguments", stored)
    if row.null_filled and not isinstance(stored, str):
        arguments = without_nulls(arguments)
    named = {"name": row.checked(f"{name}.name", function.get("name")), "arguments": arguments}
    return {"type": "function"} | call | {"function": without_nulls(function) | named}


def _join_parts(row: Row, name: str, message: Message) -> None:
    texts = []
    for part in message["content"]:
        fields = without_nulls(part) if isinstance(part, dict) else {"text": part}
        kind = fields.get("type", next(iter(fields), "text"))
        if kind == "thinking" and isinstance(thinking := fields.get(kind, fields.get("text")), str):
            message["reasoning_content"] = message.get("reasoning_content", "") + thinking
        elif kind in ("text", "input_text", "output_text"):
            texts.append(str(fields.get("text", "")))
        else:
            raise not_text(row, f"{name!r} has a part of type {kind!r}")
    message["content"] = "".join(texts)


def _message(row: Row, name: str, stored: dict[str, Any]) -> Message:
    """Keeps every key, since a template may read any of them."""
    message = {key: value for key, value in stored.items() if value is not None}
    if "role" not in message:  # ShareGPT
        message["role"] = message.pop("from", None)
        message.setdefault("content", message.pop("value", ""))
    if message["role"] is None:
        raise row.error(f"{name!r} must be text or a list of {{role, content}} messages")
    role = row.checked(f"{name}.role", message["role"]).lower()
    if role == "function_call":
        role, message["tool_calls"] = "assistant", message.pop("content", None)
    message["role"] = role = _ROLES.get(role, role)
    if stored.get("role") is None and role not in ("system", "user", "assistant", "tool"):
        raise row.error(f"{name!r} has a turn from {role[:40]!r}; use 'human', 'gpt' or 'system'")
    for key in ("images", "image", "audio"):
        if message.get(key):
            raise not_text(row, f"{name!r} has a message with {key!r}")
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        where = f"{name}.tool_calls"
        if calls := [_tool_call(row, where, call) for call in _objects(row, where, calls)]:
            message["tool_calls"] = calls
    content = message.setdefault("content", "")
    in_parts = isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    )
    if role == "tool" and not isinstance(content, str) and not (in_parts and content):
        message["content"] = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        _join_parts(row, name, message)
    content = message["content"]
    if (calls or role in ("system", "developer", "tool")) and not str(content).strip():
        message["content"] = ""
    else:
        text = row.checked(f"{name}.content", content)
        message["content"] = str(content) if role == "assistant" else text
    return message


def _transcript(text: str) -> list[dict[str, Any]] | None:
    """Anthropic's HH format. A prompt in it ends with an empty turn of the assistant."""
    if not (text.lstrip().startswith("Human:") and "\n\nAssistant:" in text):
        return None
    _, *parts = _SPEAKER.split(text)
    return [{"role": r, "content": c} for r, c in zip(parts[::2], parts[1::2], strict=True)]


def read_turns(row: Row, name: str, *, prompt: bool = False) -> list[Message] | None:
    """The messages of a column, or None if it is plain text. The model's turns are not trimmed."""
    value = row.get(name)
    if isinstance(value, str):
        if MESSAGES_AS_TEXT.match(value) or (row.delimiter and _MESSAGE_AS_TEXT.match(value)):
            value = row.parsed(name, value)
        elif (value := _transcript(value)) and prompt and not value[-1]["content"].strip():
            value.pop()
    if not isinstance(value, list | dict):
        return None
    if not value:
        raise row.unusable(f"{name!r} is empty")
    if isinstance(value, list) and not (isinstance(value[0], dict) or str(value[0])[:1] == "{"):
        raise row.error(f"{name!r} must be text or a list of {{role, content}} messages")
    messages = [_message(row, name, stored) for stored in _objects(row, name, value)]
    kept = [m for m in messages if m["content"] or m["role"] not in ("system", "developer")]
    if not kept:
        raise row.unusable(f"{name!r} is empty")
    return kept


def tidy(messages: list[Message]) -> list[Message]:
    return [m | {"content": trimmed(m["content"])} for m in messages]
