"""Reads what the model is shown, and the gold answer of a problem."""

import json
import re
from dataclasses import replace

from rlkern.messages import Message, Prompt
from rlkern.train.data.multiple_choice import choices, lettered_choices, right_letter
from rlkern.train.data.row import Row
from rlkern.train.data.turns import not_text, read_template_kwargs, read_tools, read_turns, tidy

CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("question", "problem", "prompt", "instruction", *CONVERSATIONS, "query", "input")
_GOLDS = ("answer", "ground_truth", "final_answer", "expected_answer", "solution")
_GOLDS += ("reward_model.ground_truth",)
_MEDIA = ("images", "image", "videos", "video", "audios", "audio")
_PYTHON_LIST = re.compile(r"\[\s*'.*'\s*\]", re.DOTALL)
_ASK_FOR_LETTER = "Answer with the letter of the right choice."


def _system_texts(row: Row) -> list[str]:
    """From a `system` column, and from `prompt`, where the other turns come from elsewhere."""
    name = row.filled("system", "system_prompt")
    texts = [row.text(name)] if name and str(row.get(name)).strip() else []
    turns = None if row.filled("prompt") is None else read_turns(row, "prompt", prompt=True)
    return texts + [turn["content"] for turn in turns or () if turn["role"] == "system"]


def build_prompt(row: Row, messages: list[Message], *, plain: bool = False) -> Prompt:
    """`messages`, with whatever else the row holds for the chat template."""
    for name in _MEDIA:
        if name in row.values and row.values[name] not in (None, "", [], "[]"):
            raise not_text(row, f"the row has {name!r}")
    for text in reversed(_system_texts(row)):
        if any(text in turn["content"] for turn in messages if turn["role"] == "system"):
            continue
        if messages[0]["role"] == "system":  # most templates take only one
            text, messages = f"{text}\n\n{messages[0]['content']}", messages[1:]
        messages = [{"role": "system", "content": text}, *messages]
    # A last turn of the model's is continued, so the space at its end matters.
    turns = (*tidy(messages[:-1]), messages[-1])
    return Prompt(turns, read_tools(row), read_template_kwargs(row), plain, row.place)


def _with_its_material(row: Row, question: str) -> str:
    """Adds Alpaca's `instruction` and `input`, and the `context` that a question is about."""

    def material(name: str) -> list[str]:
        value = row.get(name)
        text = row.text(name) if isinstance(value, str | int | float) and str(value).strip() else ""
        return [text] if text and text not in question else []

    alpaca_input = row.get("input") if "instruction" in row.values else None
    after = material("input") if alpaca_input is not None else []
    if alpaca_input and not after and question == str(row.get("instruction")).strip():
        after = [row.text("input")] if str(alpaca_input).strip() else []  # a word of the question
    return "\n\n".join([*material("instruction"), *material("context"), question, *after])


def _history(row: Row) -> list[Message]:
    """LlamaFactory's earlier turns of an Alpaca row."""
    exchanges = row.items("history")
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges):
        return read_turns(row, "history") or []
    return [
        {"role": role, "content": row.checked("history", text)}
        for exchange in exchanges
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def read_prompt(row: Row, *names: str) -> Prompt:
    """The prompt in the first of these columns, with the row's system turn, tools and options.

    With no names, it is in any usual column, and plain text is joined by the row's `instruction`,
    `context`, `input` and `history`.
    """
    name = row.filled(*(names or PROMPTS)) or row.first(names or PROMPTS)[0]
    if turns := read_turns(row, name, prompt=True):
        while name in CONVERSATIONS and len(turns) > 1 and turns[-1]["role"] == "assistant":
            turns.pop()  # a whole conversation ends in its answer
        return build_prompt(row, turns)
    text = row.text(name)
    history = [] if names else _history(row)
    asked = {"role": "user", "content": text if names else _with_its_material(row, text)}
    return build_prompt(row, [*history, asked], plain=not history)


def read_task(row: Row) -> Prompt:
    """A problem's prompt, with its choices. It needs no gold, so it suits a user's own reward."""
    prompt, lines = read_prompt(row), lettered_choices(row)
    asked = [i for i, message in enumerate(prompt.messages) if message["role"] == "user"]
    if not lines:
        return prompt
    if not asked:
        raise row.error("the row has choices, but no user's turn to put them in")
    messages = list(prompt.messages)
    question = messages[asked[-1]]["content"]
    bare = re.sub(r"\W", "", question)
    if all(re.sub(r"\W", "", line) in bare for line in lines):  # the question lists them itself
        lines = []
    content = "\n\n".join(filter(None, [question, "\n".join(lines), _ASK_FOR_LETTER]))
    messages[asked[-1]] = messages[asked[-1]] | {"content": content}
    return replace(prompt, messages=tuple(messages))


def _gold(row: Row) -> str:
    if choices(row)[0]:
        return right_letter(row)
    name, value = row.first(_GOLDS)
    if isinstance(value, list):
        golds = row.texts(name)
        return golds[0] if len(golds) == 1 else json.dumps(golds, ensure_ascii=False)
    if _PYTHON_LIST.fullmatch(gold := row.checked(name, value)):
        raise row.error(f"{name!r} is a list in Python's spelling; write it as JSON")
    return gold


def read_problem(row: Row) -> tuple[Prompt, str]:
    """A prompt and its gold: a choice's letter, a JSON list if there are several, or the text."""
    return read_task(row), _gold(row)
