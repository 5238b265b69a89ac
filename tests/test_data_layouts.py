"""The layouts of public data sets, in model-written rows."""

import json
import os
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkern.messages import Prompt
from rlkern.options import InputError
from rlkern.rewards import math_correct
from rlkern.train.data import (
    Unusable,
    choices,
    hold_out,
    holds_pairs,
    question_key,
    read_conversation,
    read_pair,
    read_problem,
    read_prompt,
    read_rows,
    read_task,
    usable,
)


def turn(role):
    return lambda content, **more: {"role": role, "content": content, **more}


system, user, model, tool = map(turn, ("system", "user", "assistant", "tool"))


def said(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


def row(record, columns=None):
    return read_rows([record], columns)[0]


@pytest.fixture(params=["jsonl", "parquet"])
def saved(request, tmp_path):
    def save(*records):
        path = tmp_path / f"rows.{request.param}"
        if request.param == "jsonl":
            path.write_text("\n".join(map(json.dumps, records)))
        else:
            pq.write_table(pa.Table.from_struct_array(pa.array(records)), path)
        return read_rows(path)

    return save


Q = [user("q")]
PROBLEMS = {
    "GSM8K": ({"question": "q", "answer": "3 + 4\n#### 7"}, Q, "3 + 4\n#### 7"),
    "MATH": ({"problem": "q", "solution": "So \\boxed{7}."}, Q, "So \\boxed{7}."),
    "verl, DAPO": ({"prompt": Q, "reward_model": {"ground_truth": "7"}}, Q, "7"),
    "Tulu": ({"messages": [*Q, model("It is 7.")], "ground_truth": "7"}, Q, "7"),
    "OlympiadBench": ({"question": "q", "context": "c", "solution": ["s"], "final_answer": ["$7$"]}, [user("c\n\nq")], "$7$"),
    "list": ({"problem": "q", "answer": ["7", "8"]}, Q, '["7", "8"]'),
    "list as text": ({"problem": "q", "answer": '["7"]'}, Q, '["7"]'),
    "zero": ({"problem": "q", "answer": 0}, Q, "0"),
    "parts": ({"prompt": [user([{"type": "text", "text": "q"}])], "answer": "7"}, Q, "7"),
    "system": ({"system": "s", "question": "q", "answer": "7"}, [system("s"), *Q], "7"),
    "empty system": ({"system": " ", "prompt": [system(""), *Q], "answer": "7"}, Q, "7"),
    "two systems": ({"system": "s", "prompt": [system("t"), *Q], "answer": "7"}, [system("s\n\nt"), *Q], "7"),
    "prefill": ({"prompt": [*Q, model("So:\n")], "answer": "7"}, [*Q, model("So:\n")], "7"),
    "not choices": ({"question": "q", "a": 3, "b": 4, "options": "fast", "answer": "7"}, Q, "7"),
}  # fmt: skip


@pytest.mark.parametrize("name", PROBLEMS)
def test_problems(saved, name):
    record, messages, gold = PROBLEMS[name]
    (found,) = saved(record)
    prompt, answer = read_problem(found)
    assert (list(prompt.messages), answer, prompt.place) == (messages, gold, found.place)


COLOURS = ["red", "green", "blue"]
LISTED = "q\n\nA. red\nB. green\nC. blue"


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": COLOURS, "answer": 1},
        {"choices": COLOURS, "answer": "B"},
        {"choices": COLOURS, "answer": "(b)"},
        {"choices": json.dumps(COLOURS), "answer": "green"},
        {"options": COLOURS, "answer": "B", "answer_index": 1},
        {"options": dict(zip("ABC", COLOURS, strict=True)), "answer": "green"},
        {"choices": {"text": COLOURS, "label": ["A", "B", "C"]}, "answerKey": "B"},
        {"choices": {"text": COLOURS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"A": "red", "B": "green", "C": "blue", "Answer": "B"},
        {"question": LISTED, "choices": COLOURS, "answer": "B"},
    ],
)
def test_choices_are_in_the_prompt(saved, fields):
    (found,) = saved({"question": "q"} | fields)
    prompt, gold = read_problem(found)
    assert (prompt.written, gold) == (
        f"{LISTED}\n\nAnswer with the letter of the right choice.",
        "(B) green",
    )
    assert read_task(found).written == LISTED
    assert choices(found) == (COLOURS, "green")
    assert read_conversation(found)[1] == (model("B. green"),)


@pytest.mark.parametrize("texts", [["8", "-9", "1.5"], COLOURS, ["(1, 2)", "(2, 1)", "C"]])
def test_only_the_right_choice_is_paid(texts):
    _, gold = read_problem(row({"question": "q", "choices": texts, "answer": "B"}))
    right = ["B", "(B)" if gold == "B" else texts[1]]
    stated = [f"\\boxed{{{answer}}}" for answer in [*right, "A", texts[0], texts[2]]]
    assert list(math_correct(stated, [gold] * 5)) == [True, True, False, False, False]


def right_choices(*pairs):
    return [choices(r)[1] for r in read_rows([{"choices": c, "answer": a} for c, a in pairs])]


def test_the_whole_file_settles_what_a_number_means():
    digits = ["2", "3", "1"]
    assert right_choices((COLOURS, "1"), (COLOURS, "0")) == ["green", "red"]
    assert right_choices((COLOURS, 1), (COLOURS, 3)) == ["red", "blue"]
    assert right_choices((digits, 1), (COLOURS, 0)) == ["3", "red"]
    assert right_choices((digits, 1), (["7", "8"], 8)) == ["1", "8"]
    assert right_choices((digits, "1")) == ["1"]
    assert right_choices((["B", "A"], "A"), (COLOURS, "C")) == ["B", "blue"]
    assert right_choices((COLOURS, "A"), (COLOURS, "B"), (COLOURS, "blue")) == COLOURS


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([(COLOURS, "1"), (COLOURS, "2")], "could be an index from 0 or an index from 1"),
        ([(["2", "3", "1"], 1)], "could be the choice's text or an index"),
        ([(["B", "A"], "A")], "could be the choice's text or a letter"),
        (
            [(COLOURS, 0), (COLOURS, 0), (COLOURS, 3)],
            r"row 3: .* like the other rows' \(an index from 0",
        ),
        ([(COLOURS, 0), (COLOURS, 3)], "some rows count from 0 and others from 1"),
        ([(COLOURS, "D")], "its letter or its index"),
    ],
)
def test_an_ambiguous_answer_is_refused(pairs, message):
    with pytest.raises(InputError, match=message):
        right_choices(*pairs)


YES, NO = model("yes"), model("no")
TEXTS = {"chosen": "yes", "rejected": "no"}
CHAT = [user("p"), model("a"), user("q")]
HH = "\n\nHuman: p\n\nAssistant: a\n\nHuman: q\n\nAssistant:"
PAIRS = {
    "TRL": ({"prompt": "q"} | TEXTS, Q),
    "TRL chat": ({"prompt": Q, "chosen": [YES], "rejected": [NO]}, Q),
    "TRL implicit": ({"chosen": "It is yes", "rejected": "It is no"}, [user("It is")]),
    "UltraFeedback": ({"prompt": "q", "chosen": [*Q, YES], "rejected": [*Q, NO], "messages": [*Q, YES]}, Q),
    "system in prompt": ({"prompt": [system("s"), *Q], "chosen": [*Q, YES], "rejected": [*Q, NO]}, [system("s"), *Q]),
    "system alone": ({"prompt": [system("s")], "chosen": [*Q, YES], "rejected": [*Q, NO]}, [system("s"), *Q]),
    "history in prompt": ({"prompt": CHAT, "chosen": [*Q, YES], "rejected": [*Q, NO]}, CHAT),
    "HH": ({"chosen": f"{HH} yes", "rejected": f"{HH} no"}, CHAT),
    "HH with a prompt": ({"prompt": HH, "chosen": " yes", "rejected": " no"}, CHAT),
    "ShareGPT": ({"conversations": [said("human", "q")], "chosen": said("gpt", "yes"), "rejected": said("gpt", "no")}, Q),
    "Orca": ({"system": "s", "question": "q"} | TEXTS, [system("s"), *Q]),
    "Orca, Argilla's": ({"system": "", "input": "q"} | TEXTS, Q),
    "Alpaca": ({"instruction": "Add 3", "input": "3"} | TEXTS, [user("Add 3\n\n3")]),
}  # fmt: skip


@pytest.mark.parametrize("name", PAIRS)
def test_pairs(saved, name):
    record, messages = PAIRS[name]
    (found,) = saved(record)
    prompt, *replies = read_pair(found)
    assert holds_pairs(found) and (list(prompt.messages), replies) == (messages, [(YES,), (NO,)])


CONVERSATIONS = {
    "Tulu": ({"messages": [*CHAT, YES, user("bye")]}, CHAT[:1], [*CHAT[1:], YES]),
    "greeting": ({"messages": [model("hi"), *Q, YES]}, [model("hi"), *Q], [YES]),
    "ShareGPT": ({"system": "s", "conversations": [said("human", "q"), said("gpt", "yes")]}, [system("s"), *Q], [YES]),
    "weight": ({"messages": [user("p"), model("a", weight=0), *Q, YES]}, [user("p"), model("a", weight=0), *Q], [YES]),
    "TRL": ({"prompt": Q, "completion": [YES]}, Q, [YES]),
    "Alpaca": ({"instruction": "q", "input": "", "output": "yes", "history": [["p", "a"]]}, CHAT, [YES]),
    "Dolly": ({"instruction": "q", "context": "c", "response": "yes"}, [user("c\n\nq")], [YES]),
    "OpenOrca": ({"system_prompt": "s", "question": "q", "response": "yes"}, [system("s"), *Q], [YES]),
    "MATH": ({"problem": "q", "solution": "yes", "answer": "7"}, Q, [YES]),
    "GSM8K": ({"question": "q", "answer": "yes"}, Q, [YES]),
    "pair": ({"prompt": "q"} | TEXTS, Q, [YES]),
    "JSON reply": ({"prompt": "q", "completion": '[{"from": "Oslo"}]'}, Q, [model('[{"from": "Oslo"}]')]),
    "indented": ({"prompt": "q", "completion": "\n    pass\n"}, Q, [model("    pass")]),
    "indented turn": ({"messages": [*Q, model("\tpass")]}, Q, [model("\tpass")]),
    "continued": ({"prompt": [*Q, model("It is")], "completion": " 7"}, [*Q, model("It is")], [model(" 7")]),
    "thinking": ({"messages": [*Q, model("yes", reasoning_content="hm")]}, Q, [model("yes", reasoning_content="hm")]),
    "thinking part": ({"prompt": Q, "completion": [model([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "yes"}])]}, Q, [model("yes", reasoning_content="hm")]),
}  # fmt: skip


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_conversations(saved, name):
    record, *expected = CONVERSATIONS[name]
    prompt, reply = read_conversation(*saved(record))
    assert [list(prompt.messages), list(reply)] == expected


def calling(arguments, content=""):
    return model(
        content,
        tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}],
    )


def schema(name):
    return {
        "type": "function",
        "function": {"name": "f", "parameters": {"properties": {name: {"type": "integer"}}}},
    }


@pytest.mark.parametrize("stored", [lambda value: value, json.dumps], ids=["objects", "text"])
def test_tools_and_calls_reach_the_template(saved, stored):
    rows = saved(
        *(
            {
                "prompt": Q,
                "tools": stored([schema(name)]),
                "chat_template_kwargs": stored({name: False}),
                "chosen": [calling(stored({name: 1}), None), tool(""), YES],
                "rejected": [calling(stored({name: 2}), None)],
            }
            for name in "xy"
        )
    )
    for name, found in zip("xy", rows, strict=True):
        assert read_pair(found) == (
            Prompt(tuple(Q), (schema(name),), {name: False}),
            (calling({name: 1}), tool(""), YES),
            (calling({name: 2}),),
        )


def test_sharegpt_calls_and_a_null_that_was_meant():
    call = said("function_call", '{"name": "f", "arguments": {"x": null}}')
    turns = [said("human", "q"), call, said("observation", {"y": 1}), said("gpt", "yes")]
    _, reply = read_conversation(row({"conversations": turns}))
    assert reply == (calling({"x": None}), tool('{"y": 1}'), YES)


@pytest.mark.parametrize(
    ("read", "record", "kind", "message"),
    [
        (read_prompt, {"prompt": "q", "images": ["a.png"]}, InputError, "TRL .* rlkern.patch"),
        (read_prompt, {"prompt": [user([{"type": "image"}])]}, InputError, "TRL .* rlkern.patch"),
        (read_pair, {"chosen": [*Q, YES], "rejected": [*Q, NO], "image": "a.png"}, InputError, "TRL"),
        (read_pair, {"asked": "q", "chosen": "It is so", "rejected": "It is not"}, InputError, "no 'question' column"),
        (read_pair, {"prompt": "q", "chosen": Q, "rejected": "no"}, InputError, "must end with"),
        (read_problem, {"problem": "q", "answer": "['7']"}, InputError, "Python's spelling"),
        (read_conversation, {"messages": [*Q, calling("{")]}, InputError, "arguments': not valid JSON"),
        (read_conversation, {"messages": [*Q, YES, *Q, model("a", weight=0), *Q, YES]}, InputError, "weight 0"),
        (read_conversation, {"conversations": [said("Ann", "q"), said("gpt", "yes")]}, InputError, "from 'ann'"),
        (read_problem, {"problem": "q", "answer": []}, Unusable, "'answer' is empty"),
        (read_problem, {"problem": "q", "answer": None, "solution": "s"}, Unusable, "'answer' is empty"),
        (read_pair, {"prompt": "q", "chosen": "yes", "rejected": " "}, Unusable, "'rejected' is empty"),
        (read_pair, {"prompt": "q", "chosen": "yes", "rejected": "yes\n"}, Unusable, "are the same"),
        (read_pair, {"chosen": f"{HH} yes", "rejected": HH}, Unusable, "is empty"),
        (read_pair, {"chosen": [*Q, YES], "rejected": [user("p"), NO]}, Unusable, "differ before"),
        (read_conversation, {"messages": Q}, Unusable, "no reply"),
        (read_conversation, {"prompt": "q", "completion": "no", "label": False}, Unusable, "a bad one"),
    ],
)  # fmt: skip
def test_rows_that_are_refused_or_skipped(read, record, kind, message):
    with pytest.raises(InputError, match=f"row 1.*{message}") as caught:
        read(row(record))
    assert caught.type is kind


def test_a_column_can_be_left_out_of_the_prompt():
    found = row({"question": "q", "context": "c", "image": "python:3"}, "context=,image=")
    assert read_prompt(found) == Prompt.of("q") and found.columns["image"] == "python:3"


def test_a_tenth_of_the_rows_may_be_skipped():
    rows = read_rows([{"question": "q", "answer": "" if n == 7 else n} for n in range(20)])

    def rejecting(*golds):
        return lambda items: ["a bad gold" if gold in golds else None for _, gold in items]

    items, skipped = usable(rows, read_problem, rejecting("2"))
    assert [gold for _, gold in items] == [str(n) for n in range(20) if n not in (2, 7)]
    assert skipped == ["the data, row 3: a bad gold", "the data, row 8: 'answer' is empty"]
    with pytest.raises(InputError, match=r"3 of 20 rows .* row 3: a bad gold"):
        usable(rows, read_problem, rejecting("2", "9"))


def sums(numbers):
    return [Prompt.of(f"What is {n} + 1?") for n in numbers]


def test_no_held_question_is_trained_on():
    train, evaluated = hold_out(sums(range(600)), sums(range(500)), 200)
    assert train == sums(range(500, 600)) and len(evaluated) == 200
    with pytest.raises(InputError, match="no row is left"):
        hold_out(sums([1]), None, 200)


def test_a_question_is_the_same_in_any_form():
    (held,) = sums([1])
    forms = [Prompt.of(" what IS\u00a01+1? "), Prompt.of([system("s"), user("What is 1 + 1?")])]
    assert {question_key(form) for form in forms} == {question_key(held)}
    later = Prompt.of([*CHAT[:2], *held.messages])
    assert hold_out([*forms, later, *sums([2])], [held], 9)[0] == sums([2])
    talks = [(Prompt.of("p"), (YES, *held.messages, YES)), (Prompt.of("q"), (YES,))]
    assert hold_out(talks, [(held, ())], 9, lambda t: t[0], lambda t: t[1])[0] == talks[1:]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 999), min_size=2, max_size=200, unique=True), st.integers(1, 30))
def test_the_held_out_set_is_stable(numbers, size):
    train, evaluated = hold_out(sums(numbers * 2), None, size)
    assert 1 <= len(evaluated) <= size and len(train) == 2 * (len(numbers) - len(evaluated))
    assert not any(prompt in train for prompt in evaluated)
    random.Random(0).shuffle(numbers)
    assert hold_out(sums(numbers), None, size)[1] == evaluated
    grown = hold_out(sums([1000, *numbers]), None, size)[1]
    assert sum(prompt not in grown for prompt in evaluated) <= (sums([1000])[0] in grown)


def test_about_a_tenth_is_held_out():
    assert 160 < len(hold_out(sums(range(2000)), None, 999)[1]) < 240


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("minerva.jsonl", 200),
        ("olympiadbench.jsonl", 150),
        ("sharegpt-pairs.json", 40),
        ("copa-sse-test.jsonl", 300),
    ],
)
def test_public_sets(name, count):
    if not (path := Path(os.environ.get("RLKERN_DATA", ""), name)).exists():
        pytest.skip("needs RLKERN_DATA")
    rows = read_rows(path)
    for read in (read_pair if holds_pairs(rows[0]) else read_problem, read_conversation):
        assert len(usable(rows, read)[0]) == count
