"""Finds where the model's turns start and end in a rendered conversation.

A template may rewrite earlier turns as a conversation grows, so the text of its first messages
is not always the start of the whole text. Marker words in the messages find them instead.
"""

import re
from collections.abc import Sequence

from rlkern.messages import Message
from rlkern.models.chat.controls import END_THINK, shared_start
from rlkern.models.chat.conversation import Conversation
from rlkern.models.chat.template import KEY, call, turn, word
from rlkern.models.prefixes import Tokens, shared_length
from rlkern.options import InputError

Run = tuple[Tokens, bool]  # tokens, and whether the model wrote them

_UNCLEAR = "the model's chat template does not show where the assistant's turns start and end"


def transcript(prompt: Conversation, later: Sequence[Message]) -> tuple[Tokens, list[Run]]:
    """The tokens before the model's first turn in `later`, and the runs from there on."""
    controls, messages = prompt.controls, list(prompt.messages)
    prefill = ""
    if prompt.continues and later[0]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        begun = messages.pop()
        prefill = begun["content"]
        later = [
            begun | later[0] | {"content": prefill + (later[0].get("content") or "")},
            *later[1:],
        ]
    first = len(messages)
    messages += [prompt.prepared(message) for message in later]
    text = prompt.render(messages)
    prompt.check(messages, first)

    turns = [i for i in range(first, len(messages)) if messages[i]["role"] == "assistant"]
    if prompt.template.plain:
        return _plain_runs(prompt, messages, turns, len(prefill))
    marked = list(messages)
    # The message before each turn, and each turn that ends in text.
    answers = [i for i in turns if messages[i]["content"].rpartition(END_THINK)[2].strip()]
    for i in {i - 1 for i in turns} | set(answers):
        if i >= 0 and "tool_calls" not in messages[i]:
            marked[i] = _marked(messages[i], len(messages[i]["content"].rstrip()), word(i))
    if prefill and messages[first]["content"].startswith(prefill):
        marked[first] = _marked(marked[first], len(prefill.rstrip()), word("P"))
    ends = _positions(prompt.render(marked), text)

    starts = []
    for i in turns:
        if word(i - 1) not in ends:
            raise InputError(_UNCLEAR)
        header = prompt.render(marked[:i], generate=True).rpartition(word(i - 1))[2]
        starts.append(ends[word(i - 1)] + len(shared_start(header, text[ends[word(i - 1)] :])))
    if word("P") in ends:
        space = prefill[len(prefill.rstrip()) :]
        starts[0] = ends[word("P")] + len(shared_start(space, text[ends[word("P")] :]))

    tokens = controls.encode(text)

    def index(position: int) -> int:
        """Of the token that holds this character, which may have joined the one before it."""
        return shared_length(controls.encode(text[:position]), tokens)

    runs: list[Run] = []
    done = 0
    for i, start in zip(turns, map(index, starts), strict=True):
        last = i == turns[-1]
        end = index(ends[word(i)]) if word(i) in ends else start
        closers = controls.turn_ends if end == start else controls.closers
        stop = next((n for n in range(end, len(tokens)) if tokens[n] in closers), None)
        if stop is None and last:  # without a stop token, the model would not learn to stop
            has_calls = "tool_calls" in messages[i]
            tokens += (controls.end_of_calls if has_calls else controls.end_of_turn,)
            stop = len(tokens) - 1
        if stop is not None and tokens[stop] in controls.turn_ends:
            end = stop + 1
        if not done <= start < end:
            raise InputError(_UNCLEAR)
        runs += [(tokens[done:start], False), (tokens[start:end], True)]
        done = end
    return runs[0][0], [run for run in runs[1:] if run[0]]


def bridge(
    prompt: Conversation,
    history: Sequence[Message],
    later: Sequence[Message],
    last_token: int | None,
) -> Tokens:
    """The tokens from the model's last sampled token to where it writes next."""
    controls = prompt.controls
    if not history or history[-1]["role"] != "assistant":
        raise ValueError("the history of a rollout must end in the assistant's turn")
    said = [*history, *later]
    messages = prompt.messages[: -1 if prompt.continues else None]
    for i, message in enumerate(said):
        sampled = i < len(history) and message["role"] == "assistant"
        marker = word("END" if i == len(history) - 1 else i)
        messages.append(prompt.prepared(_stand_in(said[i:], marker) if sampled else message))
    after = prompt.render(messages, generate=True).rpartition(word("END"))[2]
    prompt.check(messages)
    has_calls = "tool_calls" in messages[-len(later) - 1]
    closed = last_token in controls.stop_ids
    if prompt.template.plain:
        tokens = controls.encode(after[after.index("\n") :])
        return tokens if closed else (controls.end_of_turn, *tokens)
    tokens = controls.encode(after)
    closers = controls.turn_ends if has_calls else controls.closers
    stop = next((n for n, token in enumerate(tokens) if token in closers), None)
    if stop is None:
        if has_calls:
            raise InputError(_UNCLEAR)
        return tokens
    if closed and (tokens[stop] == last_token or tokens[stop] not in controls.opens_next):
        return tokens[stop + 1 :]
    return tokens[stop:] if closed or has_calls else tokens


def _stand_in(said: Sequence[Message], marker: str) -> Message:
    """For the sampled turn `said[0]`, which may be anything: one that any template accepts."""
    names = [entry.get("function", entry)["name"] for entry in said[0].get("tool_calls") or ()]
    ids = [entry.get("id") for entry in said[0].get("tool_calls") or ()]
    for i, message in enumerate(said[1:]):
        if message["role"] != "tool":
            break
        if i >= len(names):  # the result is an error, for a call that could not be read
            names.append(message.get("name") or "unknown")
            ids.append(message.get("tool_call_id"))
    if len(said) < 2 or said[1]["role"] != "tool":
        return turn("assistant", marker)
    calls = [call(name, {KEY: marker}) | {"id": id} for name, id in zip(names, ids, strict=True)]
    return turn("assistant") | {"tool_calls": calls}


def _marked(message: Message, position: int, marker: str) -> Message:
    content = message["content"]
    return message | {"content": content[:position] + marker + content[position:]}


def _positions(marked: str, text: str) -> dict[str, int]:
    """Where in `text` each marker would be, given the same rendering with markers."""
    pieces = re.split("(" + word(r"(?:\d+|P)") + ")", marked)
    if "".join(pieces[::2]) != text:
        raise InputError(_UNCLEAR)
    positions, length = {}, 0
    for piece, marker in zip(pieces[::2], pieces[1::2], strict=False):
        length += len(piece)
        positions[marker] = length
    return positions


def _plain_runs(
    prompt: Conversation, messages: list[Message], turns: list[int], prefilled: int
) -> tuple[Tokens, list[Run]]:
    """With no template, a turn is a line, and the model's turns get the end-of-sequence token."""
    controls, text = prompt.controls, prompt.render(messages)
    starts = [len(prompt.render(messages[:i])) for i in turns]
    ends = [len(prompt.render(messages[: i + 1])) - 1 for i in turns]
    starts[0] += prefilled
    runs: list[Run] = []
    for start, end, next_start in zip(starts, ends, [*starts[1:], None], strict=True):
        runs.append(((*controls.encode(text[start:end]), controls.end_of_turn), True))
        if next_start is not None:
            runs.append((controls.encode(text[end:next_start]), False))
    return tuple(controls.tokenizer(text[: starts[0]], verbose=False)["input_ids"]), runs
