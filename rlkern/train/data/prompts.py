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
_GOLDS = (
    "answer",
    "ground_truth",
    "final_answer",
    "expected_answer",
    "solution",
    "reward_model.ground_truth",
)
_MEDIA = ("images", "image", "videos", "video", "audios", "audio")
_PYTHON_LIST = re.compile(r"\[\s*'.*'\s*\]", re.DOTALL)
_PLAIN_CHOICE = re.compile(r"-?\d+(?:\.\d+)?|[A-Za-z][a-z](?:[a-z]+| [a-z]+)(?: [a-z]+)*\.?")
_MARKS = re.compile(r"[\s.:()]")
_ASK_FOR_LETTER = "Answer with the letter of the right choice."


def _system_texts(row: Row, column: str) -> list[str]:
    """From a `system` column, and from `prompt` if the other turns are from another `column`."""
    name = row.filled("system", "system_prompt")
    texts = [row.text(name)] if name and str(row.get(name)).strip() else []
    elsewhere = column != "prompt" and row.filled("prompt")
    turns = read_turns(row, "prompt", prompt=True) if elsewhere else None
    return texts + [turn["content"] for turn in turns or () if turn["role"] == "system"]


def build_prompt(
    row: Row, messages: list[Message], column: str = "", *, plain: bool = False
) -> Prompt:
    """The `messages` of a `column`, with whatever else the row holds for the chat template."""
    for name in _MEDIA:
        if row.values.get(name) not in (None, "", [], "[]"):
            raise not_text(row, f"the row has {name!r} (--columns {name}= leaves it out)")
    for text in reversed(_system_texts(row, column)):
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
    instruction, context, given = (
        row.text(name) if isinstance(value, str | int | float) and str(value).strip() else ""
        for name in ("instruction", "context", "input")
        for value in [row.values.get(name)]
    )
    if question == instruction:
        return "\n\n".join(filter(None, [context, instruction, given]))
    # Another column may hold the prompt that was made of these.
    parts = [instruction, context, given if instruction else ""]
    return "\n\n".join([*(part for part in parts if part not in question), question])


def _history(row: Row) -> list[Message]:
    """LlamaFactory's earlier turns of an Alpaca row."""
    exchanges = row.items("history") if str(row.values.get("history")).startswith("[") else []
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
        return build_prompt(row, turns, name)
    text = row.text(name)
    history = [] if names else _history(row)
    asked = {"role": "user", "content": text if names else _with_its_material(row, text)}
    return build_prompt(row, [*history, asked], name, plain=not history)


def _with_choices(row: Row, request: str) -> Prompt:
    prompt = read_prompt(row)
    if not (lines := lettered_choices(row)):
        return prompt
    messages = list(prompt.messages)
    asked = [i for i, message in enumerate(messages) if message["role"] == "user"]
    if not asked:
        raise row.error("the row has choices, but no user's turn to put them in")
    question = messages[asked[-1]]["content"]
    bare = _MARKS.sub("", question)
    if all(_MARKS.sub("", line) in bare for line in lines):  # the question lists them itself
        lines = []
    content = "\n\n".join(filter(None, [question, "\n".join(lines), request]))
    messages[asked[-1]] = messages[asked[-1]] | {"content": content}
    return replace(prompt, messages=tuple(messages))


def read_task(row: Row) -> Prompt:
    """A problem's prompt, with its choices. It needs no gold, so it suits a user's own reward."""
    return _with_choices(row, "")


def read_gold(row: Row) -> str:
    if text := choices(row)[1]:
        # The answer check then takes the letter or the text. It would misread a formula here.
        letter = right_letter(row)
        return f"({letter}) {text}" if letter <= "J" and _PLAIN_CHOICE.fullmatch(text) else letter
    name, value = row.first(_GOLDS)
    if isinstance(value, list):
        golds = row.texts(name)
        return golds[0] if len(golds) == 1 else json.dumps(golds, ensure_ascii=False)
    if _PYTHON_LIST.fullmatch(gold := row.checked(name, value)):
        raise row.error(f"{name!r} is a list in Python's spelling; write it as JSON")
    return gold


def read_problem(row: Row) -> tuple[Prompt, str]:
    """A prompt and its gold. A choice is like "(B) 12", and several golds are a JSON list."""
    return _with_choices(row, _ASK_FOR_LETTER), read_gold(row)
