"""A chat template that renders every field of a conversation, or refuses it."""

import json
import secrets
from collections.abc import Mapping, Sequence
from itertools import pairwise
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jinja2

from rlkern.messages import Message
from rlkern.models.chat import preludes
from rlkern.options import InputError

Tools = Sequence[Mapping[str, Any]]

# Templates differ in the name under which they read a turn's thinking.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_NOT_OPTIONS = {"messages", "tools", "add_generation_prompt"}


_NONCE = secrets.token_hex(4)  # so that no row or tool output holds a stand-in word


def word(name: str | int) -> str:
    """Stands for a field, to find it in a rendering. No template escapes, trims or writes it."""
    return f"zq{_NONCE}{name}qz"


def turn(role: str, content: str = "", reasoning: str = "") -> Message:
    thinking = dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else {}
    return {"role": role, "content": content, **thinking}


def call(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*arguments: Mapping[str, Any], reasoning: str = "") -> Message:
    """A turn that calls the probes' tool once for each of `arguments`."""
    calls = [call(NAME, given) for given in arguments]
    return turn("assistant", "", reasoning) | {"tool_calls": calls}


def between(text: str, first: str, second: str = "") -> str:
    """What `text` has after `first`, up to `second` or its end. Empty if it lacks either."""
    rest = text.partition(first)[2]
    return rest[: max(rest.find(second), 0)] if second else rest


QUESTION, ANSWER, THOUGHT, RESULT, NAME, KEY, VALUE = map(word, "QATRNKV")
ASKING, ANSWERING = turn("user", QUESTION), turn("assistant", ANSWER)
_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "Text."}}}
_FUNCTION = {"name": NAME, "description": word("D"), "parameters": _PARAMETERS | {"required": []}}
TOOLS = ({"type": "function", "function": _FUNCTION},)


class _Shape(NamedTuple):
    """All that decides whether a template shows a message's fields."""

    role: str
    content: bool
    inline_thinking: bool  # these two count only in a turn that is trained
    reasoning: bool
    calls: int


class Template:
    """Renders messages as text with the tokeniser's template.

    Nothing is assumed about a template. What it can show is found by rendering made-up
    conversations, the probes, and looking for their words in the text.
    """

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self.tokenizer, self.options = tokenizer, dict(options)
        self.plain = not tokenizer.chat_template
        # A tokeniser may have a second template for conversations with tools.
        self.source, self._tool_source = (
            preludes.PLAIN_LINES if self.plain else tokenizer.get_chat_template(None, tools)
            for tools in (None, list(TOOLS))
        )
        self._names = set().union(*map(_variables, {self.source, self._tool_source}))
        self._dropped: dict[tuple[tuple[_Shape, ...], bool, str], str] = {}
        self._needs_ids = False
        self._check_options(self.options)
        if QUESTION not in self.probe([ASKING]):
            self.source = self._tool_source = preludes.CONTENT_AS_PARTS + self.source
        self.render([[ASKING]], generate=True)
        self.check([ASKING, ANSWERING])

        self._needs_ids = not self._shows_tools()  # so the next probe has ids
        self.tools_as_text = self.source.startswith(preludes.TOOLS_AS_TEXT_NOTE)
        if not self._shows_tools():
            has_system = word("S") in self.probe([turn("system", word("S")), ASKING, ANSWERING])
            prelude = preludes.tools_as_text("system" if has_system else "user")
            self._tool_source, self._needs_ids = prelude + self.source, False
            self.tools_as_text = True

        thinking = turn("assistant", ANSWER, THOUGHT), calling({KEY: VALUE}, reasoning=THOUGHT)
        self.reads_reasoning = "reasoning_content" in self._names or any(
            THOUGHT in self.probe([ASKING, reply]) for reply in thinking
        )
        inline = turn("assistant", f"<think>{THOUGHT}</think>{ANSWER}")
        self.doubles_thinking = (
            between(self.probe([ASKING, inline]), QUESTION).count("</think>") > 1
        )

    @property
    def for_serving(self) -> Any:
        """A `chat_template` with which the tokeniser alone renders tools as this does."""
        changed = self.tools_as_text and not self.plain
        return self._tool_source if changed else self.tokenizer.chat_template

    def render(
        self,
        conversations: Sequence[Sequence[Message]],
        tools: Tools = (),
        options: Mapping[str, Any] | None = None,
        *,
        generate: bool = False,
    ) -> list[str]:
        """With `generate`, each text ends where the model starts its reply."""
        self._check_options(options or {})
        if tools or any(map(_uses_tools, conversations)):
            source, conversations = self._tool_source, [self._linked(c) for c in conversations]
        else:
            source = self.source
        try:
            return self.tokenizer.apply_chat_template(
                [list(messages) for messages in conversations],
                tools=list(tools) or None,
                chat_template=source,
                add_generation_prompt=generate,
                tokenize=False,
                **self.options | dict(options or {}),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"the model's chat template refuses this: {reason}") from error

    def probe(self, messages: Sequence[Message], *, generate: bool = False) -> str:
        """A made-up conversation's text, or nothing if the template refuses it."""
        try:
            tools = TOOLS if _uses_tools(messages) else ()
            return self.render([messages], tools, generate=generate)[0]
        except InputError:
            return ""

    def check(
        self,
        messages: Sequence[Message],
        tools: Tools = (),
        options: Mapping[str, Any] | None = None,
        trained_from: int | None = None,
    ) -> None:
        """Refuses messages of which the template would leave something out.

        Templates leave out the thinking of earlier turns by design, so thinking counts only in
        the messages from index `trained_from` on.
        """
        first = len(messages) if trained_from is None else trained_from
        shapes = tuple(
            _Shape(
                message["role"],
                bool(message["content"]),
                i >= first and message["role"] == "assistant" and "</think>" in message["content"],
                i >= first and "reasoning_content" in message,
                len(message.get("tool_calls", ())),
            )
            for i, message in enumerate(messages)
        )
        key = shapes, bool(tools), json.dumps(options) if options else "{}"
        if key not in self._dropped:
            self._dropped[key] = self._find_dropped(*key)
        if field := self._dropped[key]:
            raise InputError(f"the model's chat template would leave out {field}")

    def _find_dropped(self, shapes: tuple[_Shape, ...], has_tools: bool, options: str) -> str:
        fields = {word("D"): "the tools"} if has_tools else {}

        def stand_in(field: str) -> str:
            fields[word(len(fields))] = field
            return word(len(fields) - 1)

        messages = []
        for number, shape in enumerate(shapes, 1):
            place = f"message {number} ({shape.role})"
            thinking = f"the thinking of {place}; remove it, or use a template that keeps it"
            content = stand_in(f"the text of {place}") if shape.content else ""
            if shape.inline_thinking:
                content = f"<think>{stand_in(thinking)}</think>{content}"
            message = turn(shape.role, content, stand_in(thinking) if shape.reasoning else "")
            if shape.calls:
                named = (f"tool call {n + 1} of {place}" for n in range(shape.calls))
                message["tool_calls"] = [call(NAME, {KEY: stand_in(field)}) for field in named]
            messages.append(message)
        tools, generate = TOOLS if has_tools else (), shapes[-1].role != "assistant"
        (text,) = self.render([messages], tools, json.loads(options), generate=generate)
        return next((field for found, field in fields.items() if found not in text), "")

    def _shows_tools(self) -> bool:
        text = self.probe([ASKING, calling({KEY: VALUE}), turn("tool", RESULT)], generate=True)
        return all(found in text for found in (word("D"), VALUE, RESULT))

    def _check_options(self, options: Mapping[str, Any]) -> None:
        for name in options:
            if name not in self._names or name in _NOT_OPTIONS:
                raise InputError(f"the model's chat template has no option {name!r}")

    def _linked(self, messages: Sequence[Message]) -> list[Message]:
        """Gives each tool result its call's name, and both an id if the template wants one."""
        linked: list[Message] = []
        waiting: list[dict[str, Any]] = []
        ids: dict[str, str] = {}

        def valid_id(given: str) -> str:  # Mistral's templates take nine letters or digits
            valid = len(given) == 9 and given.isalnum()
            return given if valid else ids.setdefault(given, f"call{len(ids):05}")

        for i, message in enumerate(messages):
            if calls := message.get("tool_calls"):
                waiting = [{"id": f"{i}-{n}"} | entry for n, entry in enumerate(calls)]
                if self._needs_ids:
                    calls = [entry | {"id": valid_id(str(entry["id"]))} for entry in waiting]
                    message = message | {"tool_calls": calls}
            elif message["role"] == "tool" and waiting:
                answered = next(
                    (entry for entry in waiting if entry["id"] == message.get("tool_call_id")),
                    waiting[0],
                )
                waiting.remove(answered)
                message = {"name": answered["function"]["name"]} | message
                if self._needs_ids:
                    message["tool_call_id"] = valid_id(str(answered["id"]))
            linked.append(message)
        return linked


def with_jinja_template(tokenizer: Any) -> Any:
    """The tokeniser, or for mistral-common's, which has no template, transformers' equivalent."""
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    from transformers import PreTrainedTokenizerFast

    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder, save_format="hf")
        return PreTrainedTokenizerFast.from_pretrained(folder)


def _uses_tools(messages: Sequence[Message]) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in messages)


def _variables(source: str) -> set[str]:
    """The names in a template's code, other than attributes."""
    try:
        code = [token for token in jinja2.Environment().lex(source) if token[1] != "whitespace"]
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"the model's chat template is not valid Jinja: {error}") from error
    return {
        text for before, (_, kind, text) in pairwise(code) if kind == "name" and before[2] != "."
    }
