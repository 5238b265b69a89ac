"""Text to token ids, such that text stays text."""

import re
from collections.abc import Collection, Sequence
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


def encode_prompts(
    tokenizer: Any, prompts: Sequence[Prompt], reply_start: str = ""
) -> list[list[int]]:
    """Prompts in the model's chat format, or as plain lines for a model that has none."""
    chats = [
        [
            {"role": defuse(role, tokenizer), "content": defuse(text, tokenizer)}
            for role, text in ([("user", prompt)] if isinstance(prompt, str) else prompt)
        ]
        for prompt in prompts
    ]
    if plain := not tokenizer.chat_template:
        texts = ["".join(turn["content"] + "\n" for turn in chat) for chat in chats]
    else:
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    texts = [text + reply_start for text in texts]
    return tokenizer(texts, add_special_tokens=plain, verbose=False)["input_ids"]


def encode_prompt(tokenizer: Any, prompt: Prompt, reply_start: str = "") -> list[int]:
    return encode_prompts(tokenizer, [prompt], reply_start)[0]


def with_instruction(prompt: Prompt, instruction: str) -> Prompt:
    """The prompt with `instruction` at the end of its last turn."""
    if isinstance(prompt, str):
        return f"{prompt} {instruction}".strip()
    return (*prompt[:-1], (prompt[-1][0], f"{prompt[-1][1]} {instruction}".strip()))


def encode_after_reply(tokenizer: Any, text: str) -> tuple[int, ...]:
    """What the chat format puts between two replies, around a user's `text`."""
    if not tokenizer.chat_template:
        return encode_text(tokenizer, f"\n{text}\n")
    said = [("user", "?"), ("assistant", "REPLY"), ("user", defuse(text, tokenizer))]
    turns = [{"role": role, "content": content} for role, content in said]
    chat = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    between = chat.partition("REPLY")[2]
    return tuple(tokenizer(between, add_special_tokens=False, verbose=False)["input_ids"])


def encode_text(tokenizer: Any, text: str) -> tuple[int, ...]:
    """Text that continues a sequence."""
    return tuple(
        tokenizer(defuse(text, tokenizer), add_special_tokens=False, verbose=False)["input_ids"]
    )


def shortened(tokenizer: Any, text: str, tokens: int) -> str:
    """The start of `text`, of at most this many tokens."""
    ids = encode_text(tokenizer, text)
    return text if len(ids) <= tokens else tokenizer.decode(ids[:tokens])
