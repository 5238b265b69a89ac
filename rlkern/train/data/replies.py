"""Reads the replies to train on: preference pairs for DPO, and conversations for SFT."""

import re

from rlkern.messages import Message, Prompt
from rlkern.train.data.multiple_choice import lettered_choices, right_letter
from rlkern.train.data.prompts import CONVERSATIONS, PROMPTS, build_prompt, read_task
from rlkern.train.data.row import Row
from rlkern.train.data.turns import read_turns, tidy

Reply = tuple[Message, ...]  # starts and ends with a turn of the model's

_CHOSEN = ("chosen", "chosen_response", "response_chosen")
_REJECTED = ("rejected", "rejected_response", "response_rejected")
_WRITTEN = ("completion", "response", "output", "solution")
_REPLIES = (*_WRITTEN, *_CHOSEN, "answer")
_WHOLE_WORDS = re.compile(r".*\s", re.DOTALL)


def _column(row: Row, name: str) -> list[Message]:
    """A reply, or a whole conversation that ends in one."""
    if turns := read_turns(row, name):
        if turns[-1]["role"] != "assistant":
            raise row.error(f"{name!r} must end with a message whose role is 'assistant'")
        return turns
    row.text(name)  # checks it
    return [{"role": "assistant", "content": str(row.get(name))}]


def _reply(prompt: Prompt, turns: list[Message]) -> Reply:
    reply = tidy(turns)
    if prompt.messages[-1]["role"] == "assistant":  # it goes on from there, space and all
        reply[0] = turns[0] | {"content": turns[0]["content"].rstrip()}
    return tuple(reply)


def _reply_starts(turns: list[Message]) -> list[int]:
    """Where the model starts to write after someone else has."""
    roles = [turn["role"] for turn in turns]
    return [i for i in range(1, len(roles)) if roles[i] == "assistant" != roles[i - 1]]


def _is_whole(row: Row, turns: list[Message]) -> bool:
    return turns[0]["role"] != "assistant" or (len(turns) > 1 and not row.filled(*PROMPTS))


def _context(row: Row, turns: list[Message]) -> Prompt:
    """The turns before a reply, or the `prompt` column if it is those turns and earlier ones."""
    stated = read_turns(row, "prompt", prompt=True) if row.filled("prompt") else None
    longer = stated and tidy(stated[-len(turns) :]) == tidy(turns)
    return build_prompt(row, stated if stated and longer else turns)


def holds_pairs(row: Row) -> bool:
    return any(name in row.values for name in _CHOSEN + _REJECTED)


def _shared_text(row: Row, chosen: str, rejected: str) -> tuple[Prompt, str, str]:
    """TRL's implicit prompt: the words that both texts start with."""
    differences = (i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b)
    start = _WHOLE_WORDS.match(chosen[: next(differences, min(len(chosen), len(rejected)))])
    other_text = any(
        isinstance(value, str) and value and name not in _CHOSEN + _REJECTED
        for name, value in row.values.items()
    )
    if other_text or not (start and start[0].strip()):  # another column may be the prompt
        raise row.missing(*PROMPTS[:3])
    shared = start[0].rstrip()
    prompt = build_prompt(row, [{"role": "user", "content": shared.lstrip()}], plain=True)
    return prompt, chosen[len(shared) :], rejected[len(shared) :]


def read_pair(row: Row) -> tuple[Prompt, Reply, Reply]:
    """A prompt, the chosen reply and the rejected one."""
    chosen, rejected = (_column(row, row.first(names)[0]) for names in (_CHOSEN, _REJECTED))
    if chosen == rejected:
        raise row.unusable("'chosen' and 'rejected' are the same")
    if _is_whole(row, chosen) or _is_whole(row, rejected):
        first, second = tidy(chosen), tidy(rejected)
        starts = set(_reply_starts(chosen)) & set(_reply_starts(rejected))
        start = max((i for i in starts if first[:i] == second[:i]), default=0)
        if not start or (first[start] == second[start] and first != second):
            raise row.unusable("'chosen' and 'rejected' differ before the model's reply")
        prompt, chosen, rejected = _context(row, chosen[:start]), chosen[start:], rejected[start:]
    elif any(name in row.values for name in PROMPTS):
        prompt = read_task(row)
    else:
        prompt, *texts = _shared_text(row, chosen[0]["content"], rejected[0]["content"])
        chosen, rejected = ([{"role": "assistant", "content": text}] for text in texts)
    better, worse = _reply(prompt, chosen), _reply(prompt, rejected)
    if better == worse:
        raise row.unusable("'chosen' and 'rejected' are the same")
    return prompt, better, worse


def _split(row: Row, name: str, turns: list[Message]) -> tuple[Prompt, Reply]:
    """Splits a conversation before the first reply that is trained on."""
    roles = [turn["role"] for turn in turns]
    asked = roles.index("user") if "user" in roles else 0
    starts = [i for i in _reply_starts(turns) if i > asked and turns[i].get("weight") != 0]
    if not starts:
        raise row.unusable(f"{name!r} has no reply of the assistant's to train on")
    trained = [
        i for i, turn in enumerate(turns) if roles[i] == "assistant" and turn.get("weight") != 0
    ]
    reply = turns[starts[0] : trained[-1] + 1]
    if any(turn["role"] == "assistant" and turn.get("weight") == 0 for turn in reply):
        raise row.error(f"{name!r} has a reply of weight 0 between trained ones; split the row")
    prompt = _context(row, turns[: starts[0]])
    return prompt, _reply(prompt, reply)


def _sft_turns(row: Row) -> tuple[str, list[Message]]:
    """The column that holds the reply, and its messages."""
    mapped = any(name in row.mapped for name in _REPLIES)
    if not mapped and (name := row.filled(*CONVERSATIONS)):
        if not (turns := read_turns(row, name)):
            raise row.error(f"{name!r} must be a list of {{role, content}} messages")
        if turns[-1]["role"] == "assistant" or not row.filled(*_REPLIES):
            return name, turns
    if (lines := lettered_choices(row)) and not row.filled(*_WRITTEN, *_CHOSEN):
        letter = right_letter(row)
        return "answer", [{"role": "assistant", "content": lines[ord(letter) - ord("A")]}]
    name = row.filled(*_REPLIES) or row.first((*CONVERSATIONS, *_REPLIES))[0]
    value = row.get(name)
    if name in ("solution", "answer") and isinstance(value, list) and str(value)[:2] != "[{":
        return name, [{"role": "assistant", "content": row.texts(name)[0]}]  # any one will do
    turns = _column(row, name)
    if row.filled("reasoning_content") and len(turns) == 1:
        turns = [{"reasoning_content": row.text("reasoning_content")} | turns[0]]
    return name, turns


def read_conversation(row: Row) -> tuple[Prompt, Reply]:
    """A prompt and all that follows it, of which SFT trains on the model's turns."""
    if str(row.get("label")).lower() == "false" and "completion" in row.values:
        raise row.unusable("'label' is false, which marks the completion as a bad one")
    name, turns = _sft_turns(row)
    if name in CONVERSATIONS or _is_whole(row, turns):
        return _split(row, name, turns)
    prompt = read_task(row)
    return prompt, _reply(prompt, turns)
