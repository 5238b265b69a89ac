"""Prompts, replies to train on, and later turns of a rollout, as tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from typing import Any

from rlkern.messages import Message, Prompt
from rlkern.models.chat import spans
from rlkern.models.chat.calls import CallSyntax, find_syntax
from rlkern.models.chat.controls import END_THINK, THINK, Controls
from rlkern.models.chat.conversation import Conversation
from rlkern.models.chat.replies import read_reply
from rlkern.models.chat.spans import Run, Tokens
from rlkern.models.chat.template import Template, Tools, with_jinja_template
from rlkern.options import InputError

__all__ = ["Chat", "Run", "Tokens"]


@contextmanager
def _naming(prompt: Prompt) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not prompt.place:
            raise
        raise InputError(f"{prompt.place}: {error}") from error


class Chat:
    """Turns messages into a model's tokens by its own chat template, and its tokens into messages.

    Whatever the template would leave out or cannot render is an `InputError` that names the row.
    A tokeniser with no template gets one line of text a message.
    """

    def __init__(
        self,
        tokenizer: Any,
        eos_ids: Iterable[int] = (),
        *,
        system_prompt: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer, self.system_prompt = with_jinja_template(tokenizer), system_prompt
        self._template = Template(self.tokenizer, template_kwargs or {})
        self._controls = Controls(self._template, eos_ids)
        self.stop_ids = self._controls.stop_ids
        self.end_of_turn = self._controls.end_of_turn
        self.tools_as_text = self._template.tools_as_text  # the template has no place for tools
        if system_prompt:
            self.render(Prompt.of("?"))

    @property
    def serving_template(self) -> Any:
        """The `chat_template` to save with a model that was trained with tools."""
        return self._template.for_serving

    def render(self, prompt: Prompt) -> str:
        """The text that the model is shown, control tokens included."""
        with _naming(prompt):
            return self._conversation(prompt).prompt_text()

    def prompts(self, prompts: Sequence[Prompt]) -> list[Tokens]:
        """Each prompt up to where the model writes. A last turn of the model's is continued."""
        conversations = []
        for prompt in prompts:
            with _naming(prompt):
                conversations.append(self._conversation(prompt))
        texts = []
        try:
            for _, alike in groupby(conversations, lambda c: (c.tools, c.options, c.continues)):
                texts += Conversation.prompt_texts(list(alike))
        except InputError:  # one by one, to name the row
            texts = [self.render(prompt) for prompt in prompts]
        if not texts:
            return []
        encoded = self.tokenizer(texts, add_special_tokens=self._template.plain, verbose=False)
        return [tuple(tokens) for tokens in encoded["input_ids"]]

    def transcript(self, prompt: Prompt, messages: Sequence[Message]) -> tuple[Tokens, list[Run]]:
        """The prompt's tokens, then runs of tokens with whether the model wrote them.

        Joined, they are the template's rendering of the whole conversation, to the last turn's
        stop token. So the prompt's last tokens can depend on the reply: a template may open
        thinking in another way when there is none.
        """
        with _naming(prompt):
            if not messages or messages[-1].get("role") != "assistant":
                raise InputError("a conversation to train on must end in the assistant's turn")
            return spans.transcript(self._conversation(prompt), messages)

    def between(
        self,
        prompt: Prompt,
        history: Sequence[Message],
        messages: Sequence[Message],
        *,
        last_token: int | None,
    ) -> Tokens:
        """From the end of the model's turn, `history[-1]`, through `messages`, to its next turn.

        `last_token` is the last that was sampled. If it is no stop token, the turn is closed here.
        """
        with _naming(prompt):
            return spans.bridge(self._conversation(prompt), history, messages, last_token)

    def reply(self, prompt_tokens: Tokens, tokens: Tokens, tools: Tools = ()) -> Message:
        """A sampled turn as a message, with `reasoning_content` and `tool_calls` if it has them.

        Calls are read only if there are `tools`. If one is malformed, the message has no calls,
        and `call_error` says why in words for the model.
        """
        self.check_tools(tools)
        syntax = self._call_syntax if tools else None
        opening = self.opening(prompt_tokens)
        return read_reply(self._controls, syntax, prompt_tokens, opening, tokens, tools)

    def check_tools(self, tools: Tools) -> None:
        """Refuses tools if the model's calls to them could not be read."""
        if tools and not (self._call_syntax or getattr(self.tokenizer, "response_template", None)):
            raise InputError(
                "this model's tool calls cannot be parsed: its chat template writes them in an "
                "unknown syntax, and its tokeniser has no response_template"
            )

    def opening(self, prompt_tokens: Tokens) -> str:
        """Thinking that is still open at the end of the prompt, from `<think>` on."""
        controls = self._controls
        if self._template.plain:
            return ""
        start = len(prompt_tokens)
        while start and (
            prompt_tokens[start - 1] not in controls.hidden
            or prompt_tokens[start - 1] in controls.mark_ids
        ):
            start -= 1
        text = self.tokenizer.decode(list(prompt_tokens[max(start - 1, 0) :]))
        for last_word in controls.header.split()[-1:]:  # a user's <think> opens nothing
            text = text.rpartition(last_word)[2]
        _, opened, thinking = controls.with_think_tags(text).rpartition(THINK)
        return opened + thinking if opened and END_THINK not in thinking else ""

    def decode(self, tokens: Iterable[int]) -> str:
        """Text with no control tokens. Tags stay, and any model's thinking is in `<think>` tags."""
        return self._controls.decode(tokens)

    def text(self, text: str, *, trusted: bool = False) -> Tokens:
        """Text that continues a turn and cannot end it. Only trusted text gets tags' tokens."""
        return self._controls.encode(self._controls.defused(text, trusted=trusted))

    def defused(self, text: str) -> str:
        """Untrusted text, changed so that it stays text even inside trusted text."""
        return self._controls.defused(text, trusted=False)

    def shortened(self, text: str, tokens: int) -> str:
        """The start of untrusted `text`, of at most this many tokens."""
        ids = self.text(text)
        return text if len(ids) <= tokens else self.tokenizer.decode(list(ids[:tokens]))

    def marked(self, prompt_tokens: Tokens, runs: Sequence[Run] = ()) -> list[tuple[str, bool]]:
        """An example as pieces of text, control tokens shown, each with whether it is trained."""
        tokens: list[int] = []
        pieces, shown = [], 0
        for run, trained in [(prompt_tokens, False), *runs]:
            tokens += run  # decoded from the start, or a run would lose its leading space
            text = self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            pieces.append((text[shown:], trained))
            shown = len(text)
        return pieces

    @cached_property
    def _call_syntax(self) -> CallSyntax | None:
        return find_syntax(self._controls)

    def _conversation(self, prompt: Prompt) -> Conversation:
        return Conversation(self._controls, prompt, self.system_prompt)
