"""Text to token ids, such that text stays text."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

Prompt = str | tuple[tuple[str, str], ...]  # what a user wrote, or (role, text) turns


@lru_cache(maxsize=8)
def _control_pattern(tokenizer: Any, keep: tuple[str, ...]) -> re.Pattern[str]:
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    names = {name for name in (*added, *tokenizer.all_special_tokens) if name not in keep}
    starts = [f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in names if len(name) > 1]
    return re.compile("|".join(starts) or "(?!)")


def defuse(text: str, tokenizer: Any, keep: Collection[str] = ()) -> str:
    """Puts a space in each control token that `text` spells, so that it cannot end a turn."""
    return _control_pattern(tokenizer, tuple(keep)).sub(r"\g<0> ", text)


def encode_prompt(tokenizer: Any, prompt: Prompt, reply_start: str = "") -> list[int]:
    """The prompt in the model's chat format, or as plain lines for a model that has none."""
    turns = [
        {"role": defuse(role, tokenizer), "content": defuse(text, tokenizer)}
        for role, text in ([("user", prompt)] if isinstance(prompt, str) else prompt)
    ]
    if not tokenizer.chat_template:
        lines = [*(turn["content"] for turn in turns), reply_start]
        return tokenizer("\n".join(lines), verbose=False)["input_ids"]
    text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    return tokenizer(text + reply_start, add_special_tokens=False, verbose=False)["input_ids"]
