"""The tokens that give a conversation its structure, and text that cannot spell them."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from rlkern.models.chat.template import (
    ANSWER,
    ANSWERING,
    ASKING,
    KEY,
    QUESTION,
    RESULT,
    THOUGHT,
    VALUE,
    Template,
    between,
    calling,
    turn,
    word,
)
from rlkern.models.prefixes import shared_length
from rlkern.options import InputError

THINK, END_THINK = "<think>", "</think>"
_TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_KNOWN_TAGS = (THINK, END_THINK, "<answer>", "</answer>", *_TOOL_TAGS)


def _spellings(names: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of any of `names`."""
    rests: dict[str, list[str]] = {}
    for name in sorted(name for name in names if len(name) > 1):
        rests.setdefault(name[0], []).append(re.escape(name[1:]))
    starts = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile("|".join(starts) or "(?!)")


def _special(tokenizer: Any) -> set[str]:
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return {*added, *tokenizer.all_special_tokens}


@lru_cache(maxsize=8)
def _special_spellings(tokenizer: Any, keep: tuple[str, ...]) -> re.Pattern[str]:
    return _spellings(_special(tokenizer) - set(keep))


def defuse(text: str, tokenizer: Any, keep: Collection[str] = ()) -> str:
    """Puts a space in each special token that `text` spells. For models that do not chat."""
    return _special_spellings(tokenizer, tuple(keep)).sub(r"\g<0> ", text)


def shared_start(first: str, second: str) -> str:
    """The start that two texts share, short of a tag that they end differently."""
    shared = first[: shared_length(first, second)]
    return shared if shared == first else re.sub(r"[<\[][^<>\[\]]*$", "", shared)


def _partner(tag: str) -> str:
    return f"<{tag[2:]}" if tag.startswith("</") else f"</{tag[1:]}"


class Controls:
    """What a template writes around turns and thinking, and which tokens do that.

    A control token, such as `<|im_end|>`, is written by the template alone and hidden from
    rewards. A tag, such as `<think>`, is text that may have a token to itself.
    """

    def __init__(self, template: Template, eos_ids: Iterable[int]) -> None:
        self.template, self.tokenizer = template, template.tokenizer
        added = self.tokenizer.added_tokens_decoder.items()
        self.names = {i: token.content for i, token in added if token.content.strip()}
        asked = template.probe([ASKING], generate=True)
        self.openers = tuple(self.names[i] for i in self._added(asked.partition(QUESTION)[0]))
        self._find_thinking(between(asked, QUESTION))
        self._find_stops(eos_ids)
        self._sort_tokens()

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def defused(self, value: Any, *, trusted: bool) -> Any:
        """Puts a space in each control token in `value`'s texts; unless trusted, in tags too."""
        if isinstance(value, str):
            return (self._controls if trusted else self._controls_and_tags).sub(r"\g<0> ", value)
        if isinstance(value, dict):
            return dict(self.defused(list(value.items()), trusted=trusted))
        if isinstance(value, list | tuple):
            return [self.defused(item, trusted=trusted) for item in value]
        return value

    def spelled(self, tokens: Iterable[int]) -> str:
        """Every token as text, with the template's marks for thinking as `<think>` tags."""
        text = self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
        return self.with_think_tags(text)

    def with_think_tags(self, text: str) -> str:
        if not self._marks:
            return text
        opening, closing, answering = self._marks
        before, *thoughts = text.split(opening)
        # Thinking that is closed but not opened was opened by the prompt.
        pieces = [before if self._closes_any_part else before.replace(closing, END_THINK, 1)]
        pieces += [thought.replace(closing, END_THINK, 1) for thought in thoughts]
        return THINK.join(pieces).replace(closing, "\n").replace(answering, "")

    def visible(self, text: str) -> str:
        return self._hidden_text.sub("", text)

    def decode(self, tokens: Iterable[int]) -> str:
        if self._marks:
            return self.visible(self.spelled(tokens))
        return self.tokenizer.decode([token for token in tokens if token not in self.hidden])

    def _added(self, text: str) -> list[int]:
        """The added tokens that `text` spells, and so not `<unk>` for a word that has no token."""
        return [i for i in self.encode(text) if i in self.names and self.names[i] in text]

    def _find_thinking(self, asked: str) -> None:
        """Sets `header`, from a user's text to the model's, and the marks around thinking."""
        probe = self.template.probe
        answered = between(probe([ASKING, ANSWERING]), QUESTION, ANSWER)
        self.header = re.split("</?think>", shared_start(asked, answered))[0]
        answer_mark = answered.removeprefix(self.header)
        thought = probe([ASKING, turn("assistant", ANSWER, THOUGHT)])
        self._within_turn = between(thought, THOUGHT, ANSWER)
        closing = self._within_turn.removesuffix(answer_mark)
        if THOUGHT not in thought:  # some show thinking only before a call
            thought = probe([ASKING, calling({KEY: VALUE}, reasoning=THOUGHT)])
            closing = "".join(self.names[i] for i in self._added(between(thought, THOUGHT))[:1])
        opening = between(thought, QUESTION, THOUGHT).removeprefix(self.header)
        self._marks: tuple[str, ...] = ()  # none where they are <think> tags already
        if opening.strip() and closing.strip() and THINK not in opening:
            self._marks = (opening.rstrip(), closing.strip(), answer_mark.rstrip())
        self.mark_ids = {i for mark in self._marks[:2] for i in self._added(mark)}
        # gpt-oss, for one, ends every part of a turn by repeating the turn's header.
        self._closes_any_part = bool(set(self._added(closing)) & set(self._added(self.header)))

    def _find_stops(self, eos_ids: Iterable[int]) -> None:
        """Sets the tokens that end a last turn, a turn before a user's, and a turn of calls."""
        given = [i for i in (self.tokenizer.eos_token_id, *eos_ids) if i is not None]
        self.names |= {i: self.tokenizer.convert_ids_to_tokens(i) for i in given}
        probe, within = self.template.probe, set(self._added(self._within_turn))

        def closers(text: str) -> list[int]:
            return [i for i in self._added(text) if i not in within]

        last = closers(between(probe([ASKING, ANSWERING]), ANSWER))
        goes_on = probe([ASKING, ANSWERING, turn("user", word("U"))], generate=True)
        self._between_turns = between(goes_on, ANSWER, word("U"))
        earlier = closers(self._between_turns)
        agreed = [i for i, other in zip(last, earlier, strict=False) if i == other and i in given]
        ends = agreed[:1] or [*last[:1], *earlier[:1]] or given[:1]
        if not ends:
            raise InputError("the model names no end-of-sequence token")
        self.end_of_turn = ends[0]

        result = turn("tool", RESULT)
        called = between(probe([ASKING, calling({KEY: VALUE}), result]), VALUE, RESULT)
        twice = probe([ASKING, calling({KEY: VALUE}, {KEY: word("W")}), result, result])
        within |= set(self._added(between(twice, VALUE, word("W")))) - set(ends)
        after_call = [i for i in closers(called) if i in ends or i in given] or closers(called)
        self.end_of_calls = ends[0] if self.template.tools_as_text else [*after_call, *ends][0]
        self.turn_ends = {*ends, self.end_of_calls}
        self.stop_ids = list(dict.fromkeys([*ends, self.end_of_calls, *given]))
        # With no token of its own to end a turn, the model stops by opening the next one.
        self.opens_next = set() if last else self.turn_ends - set(given[:1])
        # The first of these after a turn's text is the last token of that turn.
        self.closers = self.turn_ends | set(
            () if self.turn_ends & set(earlier) else self._added(self._between_turns)[:1]
        )

    def _sort_tokens(self) -> None:
        system = self.template.probe([turn("system", word("S")), ASKING], generate=True)
        around_turns = self.header + self._between_turns + between(system, word("S"), QUESTION)
        structure = {self.names[i] for i in (*self._added(around_turns), *self.stop_ids)}
        structure |= set(self.openers[:1])
        structure -= {THINK, END_THINK}
        added, special = set(self.names.values()), _special(self.tokenizer)
        tags = {
            name
            for name in added
            if re.fullmatch(r"</?\w+>", name)
            and (_partner(name) in added or name in _KNOWN_TAGS)
            and not structure & {name, _partner(name)}
        }
        controls = (special | structure) - tags
        self.openers = tuple(name for name in self.openers if name in controls)
        written = {name for name in added if name in self.template.source}
        self._controls = _spellings(controls)
        self._controls_and_tags = _spellings({*controls, *special, *written, *_KNOWN_TAGS})
        self.hidden = {i for i, name in self.names.items() if name in controls}
        longest_first = sorted(controls, key=len, reverse=True)
        self._hidden_text = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
