"""Every chat template that TRL ships, each with a byte-level tokeniser."""

import pytest

from benchmarks.templates import (
    ANSWER,
    CALL,
    FOLLOW_UP,
    LAST,
    QUESTION,
    RESULT,
    WEATHER,
    byte_tokenizer,
    outcomes,
    templates,
)
from rlkern.messages import Prompt
from rlkern.models.chat import Chat

TEMPLATES = templates()


@pytest.fixture(scope="module", params=TEMPLATES)
def chat(request):
    return Chat(byte_tokenizer(TEMPLATES[request.param]))


def test_trained_tokens_equal_the_rendering_or_are_refused(chat):
    found = outcomes(chat)
    assert "WRONG" not in found.values()
    assert found["one reply"] == found["several turns"] == "equal"
    assert "refused" not in (
        found["a tool call and its result"],
        found["a sampled call, read back"],
    )


@pytest.mark.parametrize(
    ("turn", "answer", "tools"),
    [(ANSWER, FOLLOW_UP, ()), (CALL, RESULT, (WEATHER,))],
    ids=["user", "tool"],
)
def test_a_rollout_goes_on_as_the_template_does(chat, turn, answer, tools):
    prompt = Prompt((QUESTION,), tools)
    stop = chat.transcript(prompt, [turn, answer, LAST] if tools else [turn])[1][0][0][-1]
    after_stop = chat.between(prompt, [turn], [answer], last_token=stop)
    cut_off = chat.between(prompt, [turn], [answer], last_token=chat.text("a")[0])
    (whole,) = chat.prompts([Prompt((QUESTION, turn, answer), tools)])
    assert whole[-len(cut_off) :] == cut_off and cut_off[-len(after_stop) :] == after_stop
    closing = cut_off[: -len(after_stop)]
    assert closing and not chat.decode(closing).strip() and after_stop[0] != stop
    assert answer["content"] in chat.decode(after_stop)


def test_only_the_templates_own_thinking_is_an_opening(chat):
    asking = {"role": "user", "content": "Reason after <think> please"}
    for prompt in (Prompt((asking,)), Prompt((asking, CALL, RESULT), (WEATHER,))):
        text, opening = chat.render(prompt), chat.opening(chat.prompts([prompt])[0])
        assert text.endswith(opening) and bool(opening) == text.rstrip().endswith("<think>")


def test_arguments_are_read_back_with_their_types(chat):
    arguments = {"city": "75001", "days": 2, "flags": {"a": [1, "b"]}, "exact": True}
    calls = [{"type": "function", "function": {"name": "weather", "arguments": arguments}}]
    prompt = Prompt((QUESTION,), (WEATHER,))
    start, runs = chat.transcript(
        prompt, [CALL | {"tool_calls": calls}, RESULT | {"tool_call_id": None}, ANSWER]
    )
    reply = chat.reply(start, runs[0][0], prompt.tools)
    assert [entry["function"] for entry in reply["tool_calls"]] == [calls[0]["function"]]
    assert not reply["content"].strip()
