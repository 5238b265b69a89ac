"""Teaches a 135M model to use a calculator: a cold start on the format, and then GRPO."""

import random

import rlkern

STORIES = {
    "+": ["A shop has {a} nails and gets {b} more.", "Ana ties {a} knots and Ben ties {b}."],
    "-": ["A shop has {a} nails and sells {b}.", "Of {a} knots, {b} come undone."],
    "*": ["There are {a} boxes with {b} nails each.", "{a} people tie {b} knots each."],
}


def calculator(a: int, op: str, b: int) -> int:
    """Works out a op b.

    Args:
        a: a number
        op: +, - or *
        b: a number
    """
    return {"+": int(a) + int(b), "-": int(a) - int(b), "*": int(a) * int(b)}[op]


rng, demonstrations, problems = random.Random(0), [], []
for op in "+-*" * 500:
    a, b = rng.randint(500, 999), rng.randint(101, 499)
    question = rng.choice(STORIES[op]).format(a=a, b=b) + " How many are there now?"
    problems.append({"question": question, "answer": calculator(a, op, b)})
    guess = {"a": a, "op": rng.choice("+-*"), "b": b}  # so the right operation is left to GRPO
    turns = [
        {"role": "assistant", "tool_calls": [{"name": "calculator", "arguments": guess}]},
        {"role": "tool", "content": calculator(**guess)},
        {"role": "assistant", "content": f"The answer is {calculator(**guess)}."},
    ]
    demonstrations.append({"question": question, "completion": turns})
trainer = rlkern.Trainer(instruction="", max_new_tokens=64, max_turns=1, group_size=4, eval_size=96)
sft = rlkern.SFT(demonstrations[:64], tools=[calculator], learning_rate=1e-4, schedule="linear")
grpo = rlkern.GRPO(problems[64:], tools=[calculator], max_steps=24, learning_rate=2e-5)
trainer.fit(sft, grpo)
