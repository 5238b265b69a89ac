"""A sampled turn as a message."""

from typing import Any

from rlkern.messages import Message
from rlkern.models.chat.calls import CallSyntax, checked_call
from rlkern.models.chat.controls import END_THINK, THINK, Controls
from rlkern.models.chat.spans import Tokens
from rlkern.models.chat.template import REASONING_FIELDS, Tools


def read_reply(
    controls: Controls,
    syntax: CallSyntax | None,
    prompt_tokens: Tokens,
    opening: str,
    tokens: Tokens,
    tools: Tools,
) -> Message:
    """By the tokeniser's response template if there are tools and it has one, or by `syntax`."""
    written = tokens[:-1] if tokens and tokens[-1] in controls.stop_ids else tokens
    text = opening + (controls.spelled(written) if tools else controls.decode(written))
    reasoning, content = _split_thinking(text)
    message: Message = {"role": "assistant"}
    calls: list[dict[str, Any]] = []
    try:
        has_parser = getattr(controls.tokenizer, "response_template", None)
        if tools and has_parser and not controls.template.tools_as_text:
            parsed = _parse_response(controls.tokenizer, prompt_tokens, tokens, tools)
            functions = [entry.get("function", entry) for entry in parsed.get("tool_calls") or ()]
            calls = [checked_call(f.get("name"), f.get("arguments", {})) for f in functions]
            if not calls and syntax and syntax.start.search(content):
                raise ValueError("it is not in the syntax of a call")
            content = parsed.get("content") or ""
            reasoning = next(filter(None, map(parsed.get, REASONING_FIELDS)), reasoning)
        elif syntax:
            content, calls = syntax.split(content, tools)
    except ValueError as error:
        message["call_error"] = f"The tool call could not be read: {error}"
    fields = {"reasoning_content": controls.visible(reasoning), "tool_calls": calls}
    message["content"] = controls.visible(content)
    return message | {name: value for name, value in fields.items() if value}


def _split_thinking(text: str) -> tuple[str, str]:
    """A turn's thinking, which may be cut off, and what follows it."""
    if not text.lstrip().startswith(THINK):
        return "", text.removeprefix(END_THINK)  # some templates write this for no thinking
    thinking, _, content = text.partition(THINK)[2].partition(END_THINK)
    return thinking.strip("\n"), content.lstrip("\n")


def _parse_response(tokenizer: Any, prompt_tokens: Tokens, tokens: Tokens, tools: Tools) -> Message:
    try:
        return tokenizer.parse_response(list(tokens), prefix=list(prompt_tokens), tools=list(tools))
    except (KeyError, TypeError, AttributeError, SyntaxError, RecursionError) as error:
        raise ValueError(str(error)) from error
