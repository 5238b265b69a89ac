"""Prompts and messages, in the form that chat templates take. Nothing here needs torch."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

# `role`, and `content` as text. It may also have `tool_calls`, `reasoning_content` and the like.
Message = dict[str, Any]


@dataclass(frozen=True)
class Prompt:
    """What the model is shown before its reply. If it ends in the model's turn, that is continued.

    A plain prompt was written as text, not as messages. It is still one user turn of the model's
    chat format, but a reward function gets it, and its completion, as text.
    """

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()  # JSON schemas
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # such as enable_thinking
    plain: bool = False
    place: str = field(default="", compare=False, repr=False)  # such as "train.jsonl, line 7"

    @classmethod
    def of(cls, prompt: "str | list[Message] | Self") -> Self:
        if isinstance(prompt, str):
            return cls(({"role": "user", "content": prompt},), plain=True)
        return prompt if isinstance(prompt, cls) else cls(tuple(prompt))  # type: ignore[arg-type]

    @property
    def written(self) -> str | list[Message]:
        """As TRL gives it to a reward function, and as the logs show it."""
        return self.messages[-1]["content"] if self.plain else [dict(m) for m in self.messages]

    def with_question(self, text: str) -> Self:
        """The prompt with `text` in place of the user's last turn."""
        messages = list(self.messages)
        messages[self._last_question] = messages[self._last_question] | {"content": text}
        return replace(self, messages=tuple(messages))

    def with_instruction(self, instruction: str | None) -> Self:
        """The prompt with `instruction` at the end of the user's last turn."""
        question = self.messages[self._last_question]["content"]
        return self.with_question(f"{question} {instruction}") if instruction else self

    @property
    def _last_question(self) -> int:
        turns = (i for i, message in enumerate(self.messages) if message["role"] == "user")
        return max(turns, default=-1)
