"""Messages to tokens: the chat format of the tests' models, and of a model with none."""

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
)
from rlkern.messages import Prompt
from rlkern.models.chat import Chat
from rlkern.options import InputError
from tests import tiny


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def test_a_word_tokeniser_gets_its_template():
    chat = Chat(tiny.tokenizer())
    shown = chat.tokenizer.decode
    prompts = [Prompt.of("a b"), Prompt.of([said("user", "a"), said("assistant", "Rating:")])]
    assert [shown(list(tokens)) for tokens in chat.prompts(prompts)] == [
        "user a b <end> assistant",
        "user a <end> assistant Rating:",
    ]
    start, runs = chat.transcript(
        prompts[0], [said("assistant", "sun"), said("user", "b"), said("assistant", "1")]
    )
    assert start == chat.prompts(prompts)[0]
    assert chat.marked(start, runs)[1:] == [
        (" sun <end>", True),
        (" user b <end> assistant", False),
        (" 1 <end>", True),
    ]
    assert (
        chat.between(prompts[0], [said("assistant", "sun")], [said("user", "b")], last_token=2)
        == runs[1][0]
    )
    assert chat.stop_ids == [2] and chat.decode(runs[0][0]) == "sun" and chat.prompts([]) == []


def test_no_template_gives_plain_lines():
    chat, prompt = Chat(byte_tokenizer(None)), Prompt((QUESTION,))
    assert chat.marked(*chat.transcript(prompt, [ANSWER, FOLLOW_UP, LAST])) == [
        ("Will it rain?\n", False),
        ("It will pour.</s>", True),
        ("\nAnd later?\n", False),
        ("Sunshine.</s>", True),
    ]
    assert chat.marked(chat.between(prompt, [ANSWER], [FOLLOW_UP], last_token=5)) == [
        ("</s>\nAnd later?\n", False)
    ]
    pieces = chat.marked(*chat.transcript(Prompt((QUESTION,), (WEATHER,)), [CALL, RESULT, ANSWER]))
    assert pieces[1][0].endswith("}}</tool_call></s>")
    assert pieces[2:] == [
        ("\n<tool_response>9 mm</tool_response>\n", False),
        ("It will pour.</s>", True),
    ]
    with pytest.raises(InputError, match="no option 'enable_thinking'"):
        Chat(chat.tokenizer, template_kwargs={"enable_thinking": False})
