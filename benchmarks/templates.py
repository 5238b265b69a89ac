"""Checks rlkern's tokens against every chat template that TRL ships, and counts the outcomes.

    python -m benchmarks.templates [--verbose]

Each template gets a byte-level tokeniser with the template's own markers as special tokens.
"""

import argparse
import re
from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlkern.messages import Message, Prompt
from rlkern.models.chat import Chat
from rlkern.options import InputError

_MARKER = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>"
    r"|<(?:start|end)_of_\w+>|</?(?:think|tool_call|tool_response|user|assistant|system)>"
)
_PARAMETERS = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "How far ahead."},
}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Gives the forecast.",
        "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["city"]},
    },
}
FUNCTION = {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Will it rain?"}
ANSWER = {"role": "assistant", "content": "It will pour."}
THINKING = ANSWER | {"reasoning_content": "Clouds gather."}
INLINE = {"role": "assistant", "content": "<think>\nClouds gather.\n</think>\n\nIt will pour."}
FOLLOW_UP = {"role": "user", "content": "And later?"}
LAST = {"role": "assistant", "content": "Sunshine."}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "abcdefghi", "function": FUNCTION}],
}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "9 mm"}

CASES: dict[str, tuple[Prompt, list[Message]]] = {
    "one reply": (Prompt((QUESTION,)), [ANSWER]),
    "a system turn": (Prompt((SYSTEM, QUESTION)), [ANSWER]),
    "several turns": (Prompt((QUESTION,)), [ANSWER, FOLLOW_UP, LAST]),
    "`reasoning_content`": (Prompt((QUESTION,)), [THINKING]),
    "`<think>` in the reply": (Prompt((QUESTION,)), [INLINE]),
    "a tool call and its result": (Prompt((QUESTION,), (WEATHER,)), [CALL, RESULT, ANSWER]),
}


def templates() -> dict[str, str]:
    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    paths = sorted(path for path in folder.glob("*.jinja") if "_training" not in path.stem)
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


def byte_tokenizer(template: str | None, *special: str) -> Any:
    """It also joins two line breaks, and a line break and a space, as real tokenisers do."""
    merges = [("Ċ", "Ċ"), ("Ċ", "Ġ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    markers = {*_MARKER.findall(template or ""), *special}
    markers |= {tag.replace("/", "") for tag in markers}
    backend.add_special_tokens(sorted(markers))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, bos_token="<s>", eos_token="</s>"
    )


def rendered(chat: Chat, prompt: Prompt, messages: list[Message]) -> list[int]:
    """transformers' tokens for the conversation, or none if the template does not show it all."""
    tokenizer, whole = chat.tokenizer, [*prompt.messages, *messages]
    # Some templates read `thinking`, which transformers 5.17 does not fill in for them.
    whole = [m | {"thinking": m["reasoning_content"]} if m is THINKING else m for m in whole]
    template = chat.serving_template if prompt.tools else None
    as_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in whole]
    for conversation in (whole, as_parts):
        try:
            text = tokenizer.apply_chat_template(
                conversation, list(prompt.tools) or None, chat_template=template, tokenize=False
            )
        except Exception:
            continue
        if QUESTION["content"] in text:
            return tokenizer(text, add_special_tokens=False)["input_ids"]
    return []


def outcome(chat: Chat, prompt: Prompt, messages: list[Message]) -> str:
    """`equal`, `adapted` (equal, once a field is moved to where it shows), `refused` or `WRONG`."""
    try:
        start, runs = chat.transcript(prompt, messages)
    except InputError as error:
        return "WRONG" if "\n" in str(error) else "refused"
    tokens = [*start, *(token for run, _ in runs for token in run)]
    trained = chat.tokenizer.decode([token for run, wrote in runs if wrote for token in run])
    given = chat.tokenizer.decode([*start, *(t for run, wrote in runs if not wrote for t in run)])
    for message in [*prompt.messages, *messages]:
        words = re.findall(r"[A-Z][\w ]+[.?]|9 mm|Oslo", str(message))
        inside, outside = (trained, given) if message["role"] == "assistant" else (given, trained)
        if any(text not in inside or text in outside for text in words):
            return "WRONG"
    if tokens[-1] not in chat.stop_ids or not runs[-1][1] or trained.count("</think>") > len(runs):
        return "WRONG"

    def equals(replies: list[Message]) -> bool:
        expected = rendered(chat, prompt, replies)
        if tokens[:-1] == expected:  # the template ends a last turn with no token
            return True
        rest = chat.decode(expected[len(tokens) :])
        return tokens == expected[: len(tokens)] and rest.strip() in ("", "assistant")

    if equals(messages):
        return "adapted" if prompt.tools and chat.tools_as_text else "equal"
    moved = [INLINE if m is THINKING else THINKING if m is INLINE else m for m in messages]
    return "adapted" if equals(moved) else "WRONG"


def reads_calls(chat: Chat) -> str:
    """Whether a call, as the template writes it, is read back as the same call."""
    prompt = Prompt((QUESTION,), (WEATHER,))
    try:
        start, runs = chat.transcript(prompt, [CALL, RESULT, ANSWER])
        reply = chat.reply(start, runs[0][0], prompt.tools)
    except InputError:
        return "refused"
    if [entry["function"] for entry in reply.get("tool_calls", ())] != [FUNCTION]:
        return "WRONG"
    return "adapted" if chat.tools_as_text else "equal"


def outcomes(chat: Chat) -> dict[str, str]:
    found = {case: outcome(chat, *conversation) for case, conversation in CASES.items()}
    return found | {"a sampled call, read back": reads_calls(chat)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verbose", action="store_true", help="name the templates that differ")
    verbose = parser.parse_args().verbose
    names = defaultdict(list)
    for name, template in templates().items():
        for case, result in outcomes(Chat(byte_tokenizer(template))).items():
            names[case, result].append(name)
    counts = Counter({key: len(found) for key, found in names.items()})
    results = ("equal", "adapted", "refused", "WRONG")
    print(f"| Conversation | {' | '.join(map(str.capitalize, results))} |\n|---|---|---|---|---|")
    for case in dict.fromkeys(case for case, _ in names):
        print(f"| {case} | {' | '.join(str(counts[case, result]) for result in results)} |")
    for (case, result), found in names.items():
        if result == "WRONG" or (verbose and result != "equal"):
            print(f"{case}, {result}: {' '.join(found)}")


if __name__ == "__main__":
    main()
