"""A prompt's messages, made safe and put in the form that its template reads."""

import re
from collections.abc import Sequence
from typing import Any

from rlkern.messages import Message, Prompt
from rlkern.models.chat.calls import checked_call
from rlkern.models.chat.controls import END_THINK, THINK, Controls
from rlkern.models.chat.template import REASONING_FIELDS, turn, word
from rlkern.options import InputError

_INLINE_THINKING = re.compile(r"\s*<think>(.*?)</think>\n*", re.S)


class Conversation:
    """One prompt as a template takes it: its messages, its tools and its options."""

    def __init__(self, controls: Controls, prompt: Prompt, system_prompt: str | None) -> None:
        self.controls, self.template = controls, controls.template
        messages = list(prompt.messages)
        if not messages:
            raise InputError("the prompt has no messages")
        first = next((m.get("content") for m in messages if m.get("role") == "user"), None)
        if isinstance(first, str) and first.lstrip().startswith(controls.openers):
            raise InputError(
                "the prompt is already in the model's chat format; give its messages, "
                "or its question alone"
            )
        if system_prompt and not any(m.get("role") in ("system", "developer") for m in messages):
            messages.insert(0, turn("system", system_prompt))
        self.messages = [self.prepared(message) for message in messages]
        if self.messages[-1] == turn("assistant") and len(messages) > 1:
            self.messages.pop()
        self.continues = self.messages[-1]["role"] == "assistant"
        self.tools = controls.defused(prompt.tools, trusted=True)
        self.options = controls.defused(prompt.template_kwargs, trusted=True)

    def prepared(self, message: Message) -> Message:
        """No text in it can end a turn, and its thinking is where the template shows it once."""
        role, content = message.get("role"), message.get("content") or ""
        if not isinstance(role, str) or not isinstance(content, str):
            raise InputError("a message needs a role, and content that is text")
        reasoning = ""
        others = {key: value for key, value in message.items() if value is not None}
        for field in REASONING_FIELDS:
            reasoning = others.pop(field, "") or reasoning
        if calls := others.pop("tool_calls", None):
            others["tool_calls"] = [_prepared_call(entry) for entry in calls]
        if role == "assistant":
            inline = None if reasoning else _INLINE_THINKING.match(content)
            if inline and self.template.doubles_thinking:
                content, reasoning = content[inline.end() :], inline[1].strip("\n")
            elif reasoning and not self.template.reads_reasoning:
                content, reasoning = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{content}", ""
        return self.controls.defused(
            others | turn(role, content, reasoning), trusted=role != "tool"
        )

    def render(self, messages: Sequence[Message], *, generate: bool = False) -> str:
        return self.template.render([messages], self.tools, self.options, generate=generate)[0]

    def check(self, messages: Sequence[Message], trained_from: int | None = None) -> None:
        self.template.check(messages, self.tools, self.options, trained_from)

    def prompt_text(self) -> str:
        return self._continued() if self.continues else self.prompt_texts([self])[0]

    @staticmethod
    def prompt_texts(alike: Sequence["Conversation"]) -> list[str]:
        """For conversations with the same tools and options, in one call of the template."""
        first = alike[0]
        if first.continues:
            return [conversation._continued() for conversation in alike]
        all_messages = [conversation.messages for conversation in alike]
        texts = first.template.render(all_messages, first.tools, first.options, generate=True)
        for messages in all_messages:
            first.check(messages)
        return texts

    def _continued(self) -> str:
        *earlier, last = self.messages
        if "tool_calls" in last:
            raise InputError("the prompt ends in a tool call, with no result")
        content = last["content"]
        if content.lstrip().startswith(THINK) and END_THINK not in content:
            # As a whole turn, it would follow the template's own empty thinking.
            self.check(earlier)
            text = self.render(earlier, generate=True)
            return re.sub(r"(<think>\s*)?(</think>\s*)?\Z", "", text) + content
        messages = [*earlier, last | {"content": content + word("END")}]
        text = self.render(messages)
        self.check(messages, len(earlier))
        return text.rpartition(word("END"))[0]


def _prepared_call(entry: Any) -> dict[str, Any]:
    try:
        function = entry.get("function", entry)
        return checked_call(function.get("name"), function.get("arguments") or {}, entry.get("id"))
    except (ValueError, AttributeError) as error:
        raise InputError(f"a tool call is malformed: {error}") from error
