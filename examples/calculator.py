"""Teaches a 135M model to use a calculator: a cold start on bare sums, then GRPO on stories."""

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


rng, sums, stories = random.Random(0), [], []
for op in "+-*" * 500:
    given = {"a": rng.randint(500, 999), "op": op, "b": rng.randint(101, 499)}
    answer, call = str(calculator(**given)), {"name": "calculator", "arguments": given}
    turns = [
        {"role": "assistant", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": answer},
        {"role": "assistant", "content": f"The answer is {answer}."},
    ]
    sums.append({"prompt": "What is {a} {op} {b}?".format(**given), "completion": turns})
    story = rng.choice(STORIES[op]).format(**given)
    stories.append({"question": f"{story} How many are there now?", "answer": answer})
trainer = rlkern.Trainer(instruction="", max_new_tokens=64, max_turns=1, prompts_per_step=4)
cold_start = rlkern.SFT(sums[:48], tools=[calculator], learning_rate=1e-4)
grpo = rlkern.GRPO(stories[48:], tools=[calculator], max_steps=24, learning_rate=2e-5)
trainer.fit(cold_start, grpo)
