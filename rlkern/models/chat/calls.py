"""Reads tool calls from a model's turn, in the syntax that its template writes them in."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlkern.models.chat.controls import END_THINK, Controls
from rlkern.models.chat.template import (
    ANSWER,
    ANSWERING,
    ASKING,
    KEY,
    NAME,
    QUESTION,
    RESULT,
    VALUE,
    Tools,
    between,
    call,
    calling,
    turn,
    word,
)

# From the text of one or more calls to each one's name, arguments and any id. Raises `ValueError`.
Reader = Callable[[str, Tools], Iterator[tuple[Any, ...]]]

_TAG = re.compile(r"<\w+(?= )|<[^<>]+>|\[[A-Z_]+\]")
_NAME = r"[\w.-]+"
_JSON = json.JSONDecoder(strict=False)  # models put raw line breaks in strings
_KEY_2, _VALUE_2 = word("L"), word("W")  # after KEY, for templates that sort arguments


def _first_json(text: str) -> Any:
    if not (start := re.search(r"[{\[]", text)):
        raise ValueError("it holds no JSON")
    found, end = _JSON.raw_decode(text, start.start())
    if "{" in text[end:]:
        raise ValueError("more follows its JSON")
    return found


def _read_json(arguments_key: str, text: str, tools: Tools) -> Iterator[tuple[Any, ...]]:
    """`{"name": "add", "arguments": {"a": 1}}`, or a list of these."""
    found = _first_json(text)
    for entry in found if isinstance(found, list) else [found]:
        if not isinstance(entry, dict) or set(entry) - {"name", "id", "type", arguments_key}:
            raise ValueError(f'it must be a JSON object with "name" and "{arguments_key}"')
        yield entry.get("name"), entry.get(arguments_key, {}), entry.get("id")


def _read_name_and_json(quote: str, text: str, tools: Tools) -> Iterator[tuple[Any, ...]]:
    """`add ... {"a": 1}`. With a token for its `quote`, the keys are bare."""
    head, brace, rest = text.partition("{")
    if quote != '"':
        pieces = (brace + rest).split(quote)
        pieces[1::2] = map(json.dumps, pieces[1::2])
        pieces[::2] = (re.sub(r"([^\s{}\[\],:]+):", r'"\1":', bare) for bare in pieces[::2])
        brace, rest = "", "".join(pieces)
    name = re.match(rf"\s*(?:\w+:)?({_NAME})", head)
    yield name and name[1], _first_json(brace + rest)


def _read_python(text: str, tools: Tools) -> Iterator[tuple[Any, ...]]:
    """`add(a=1)`, on lines or in a list. It is parsed, and never run."""

    class JsonNames(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            constants = {"true": True, "false": False, "null": None}
            return ast.Constant(constants[node.id]) if node.id in constants else node

    try:
        for line in ast.parse(text.strip()).body:
            value = getattr(line, "value", None)
            for node in value.elts if isinstance(value, ast.List) else [value]:
                if not isinstance(node, ast.Call) or node.args:
                    raise ValueError("it must be a call with named arguments")
                named = {k.arg: ast.literal_eval(JsonNames().visit(k.value)) for k in node.keywords}
                yield ast.unparse(node.func), json.loads(json.dumps(named))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(str(error)) from error


def _read_tagged(
    before_name: str, before_key: str, argument: re.Pattern[str], text: str, tools: Tools
) -> Iterator[tuple[Any, ...]]:
    """`<function=add><parameter=a>1</parameter>`. Only the schema tells 1 from "1"."""
    functions = [tool.get("function", tool) for tool in tools]
    schemas = {f.get("name"): (f.get("parameters") or {}).get("properties") for f in functions}
    several = before_name.startswith("<")  # each call has a tag of its own
    for body in (
        text.split(before_name)[1:] if several else [text.strip().removeprefix(before_name)]
    ):
        name = match[1] if (match := re.match(rf"\s*({_NAME})", body)) else None
        if before_key in argument.sub("", body):
            raise ValueError("an argument is not closed")
        types = schemas.get(name) or {}
        yield name, {key: _typed(raw, types.get(key, {})) for key, raw in argument.findall(body)}


def _typed(raw: str, schema: dict[str, Any]) -> Any:
    if raw.startswith("<![CDATA[") and raw.endswith("]]>"):
        raw = raw.removeprefix("<![CDATA[").removesuffix("]]>")
    kinds = schema.get("type", [])
    if "string" in ([kinds] if isinstance(kinds, str) else kinds):
        return raw
    for parse in (json.loads, ast.literal_eval):  # templates write JSON, or as Python prints
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return json.loads(json.dumps(parse(raw)))
    return raw


def _reader(body: str) -> Reader | None:
    """The reader for a syntax, from the text of a call with two arguments."""
    if f'"{NAME}"' in body and (key := re.search(rf'"(\w+)":\s*{{\s*"{KEY}"', body)):
        return partial(_read_json, key[1])
    if quoted := re.search(rf'{{\s*"?{KEY}"?:\s*(\S+?){VALUE}', body):
        return partial(_read_name_and_json, quoted[1])
    if f"{NAME}({KEY}=" in body:
        return _read_python
    if not (tags := re.match(r"(\s*</[^>]+>)\s*(.+)", between(body, VALUE, _KEY_2), re.S)):
        return None

    def loosely(text: str) -> str:  # models vary the white space between tags
        pattern = r">\s*<".join(map(re.escape, re.split(r">\s*<", text)))
        return pattern.replace("\\\n", "\n?").replace("true", "(?:true|false)")

    before_value = loosely(between(body, KEY, VALUE))
    argument = f"{re.escape(tags[2])}({_NAME}){before_value}(.*?){loosely(tags[1])}"
    head = body[: body.rfind(NAME)]
    before_name = head[max(head.rfind("<"), 0) :].strip()
    return partial(_read_tagged, before_name, tags[2], re.compile(argument, re.S))


def checked_call(name: Any, arguments: Any, call_id: Any = None) -> dict[str, Any]:
    """A call as templates take it. APIs, and so many data sets, give its arguments as text."""
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments or "{}")
    if not isinstance(name, str) or not name:
        raise ValueError("it names no tool")
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not a JSON object")
    return call(name, arguments) | ({"id": call_id} if call_id else {})


@dataclass(frozen=True)
class CallSyntax:
    """How one template writes tool calls: what is around them, and how to read what is inside."""

    start: re.Pattern[str]
    closer: str
    read: Reader

    def split(self, text: str, tools: Tools) -> tuple[str, list[dict[str, Any]]]:
        """A turn's text outside its calls, and the calls. Raises `ValueError` on a bad one."""
        content, *bodies = self.start.split(text)
        calls = []
        for body in bodies:
            if self.closer:
                body, closed, after = body.rpartition(self.closer)
                if not closed:
                    raise ValueError(f"it does not end in {self.closer}")
                content += after if after.strip() else ""
            try:
                found = [checked_call(*entry) for entry in self.read(body, tools)]
            except RecursionError:
                raise ValueError("it is nested too deeply") from None
            if not found:
                raise ValueError("it names no tool")
            calls += found
        return content.rstrip() if calls else content, calls


def _written(controls: Controls, arguments: dict[str, Any]) -> str:
    """A turn of one call, from after its thinking to before its stop token."""
    text = controls.template.probe([ASKING, calling(arguments), turn("tool", RESULT)])
    text = between(text, QUESTION, RESULT).removeprefix(controls.header)
    text = controls.with_think_tags(text).rpartition(END_THINK)[2]
    return text.partition(controls.names[controls.end_of_calls])[0]


def find_syntax(controls: Controls) -> CallSyntax | None:
    """The template's syntax, if a call that the template writes is read back the same."""
    if controls.template.tools_as_text:
        read = partial(_read_json, "arguments")
        return CallSyntax(re.compile("<tool_call>"), "</tool_call>", read)
    text = _written(controls, {KEY: VALUE, _KEY_2: _VALUE_2})
    answer = between(controls.template.probe([ASKING, ANSWERING]), QUESTION)
    head, tail = text.partition(KEY)[0], text.partition(_VALUE_2)[2]
    ending = between(answer, ANSWER)
    tags = [tag for tag in _TAG.finditer(head) if tag[0] not in answer]
    if tags and tags[0].start() < head.rfind(NAME):
        lead, opener = head[: tags[0].start()].lstrip("\n"), tags[0][0]
    else:
        lead, opener = "", head.partition(NAME)[0].strip()
    body = text.partition(opener)[2]
    start = re.escape(opener)
    if opener.startswith("{"):  # a bare JSON object is the whole turn
        start, body = rf"^\s*(?={start})", text
    elif NAME in lead:  # the name also comes before the call, as its recipient
        start = f"(?:{re.escape(lead).replace(NAME, _NAME)})?{start}"
    closers = [tag for tag in _TAG.findall(tail) if tag not in ending and tag not in head]
    if not opener or not (reader := _reader(body)):
        return None
    syntax = CallSyntax(re.compile(start), closers[-1] if closers else "", reader)
    arguments = {KEY: "7", _KEY_2: 2, word("M"): "a, b: c"}
    tools = [{"name": NAME, "parameters": {"properties": {KEY: {"type": "string"}}}}]
    try:
        calls = syntax.split(_written(controls, arguments), tools)[1]
    except ValueError:
        return None
    read_back = [entry["function"] for entry in calls]
    return syntax if read_back == [{"name": NAME, "arguments": arguments}] else None
