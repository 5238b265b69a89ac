"""Rows, rewards and a scripted sampler for the trainer's tests."""

from contextlib import nullcontext
from itertools import product
from typing import ClassVar

import rlkern
from rlkern.rollout.sampler import Completion
from tests import tiny
from tests.test_decomposer import byte_tokenizer, network

WORDS = ("a", "b", "sun", "rain", "1")
ROWS = [
    {"prompt": f"{x} {y}", "chosen": f"sun {x}", "rejected": f"rain 2 3 {y}", "answer": "3"}
    for x, y in product(WORDS, WORDS)
]
QUICK = {"max_steps": 2, "prompts_per_step": 2, "learning_rate": 0.01}
SAMPLED = QUICK | {"max_new_tokens": 5, "group_size": 4}


def sunny(completions, **_):
    return [text.count("sun") + len(text) / 50 for text in completions]


def log(trainer, name="metrics"):
    return tiny.read_lines(trainer.folder.path / f"{name}.jsonl")


def fit(*stages, **settings):
    """A trainer that has trained a new tiny model."""
    trainer = rlkern.Trainer(tiny.model(), tiny.tokenizer(), **settings)
    trainer.summary = trainer.fit(*stages)
    return trainer


class Script:
    """A sampler that writes `say(context, seed)`, and ends its turn unless the budget cuts it."""

    say: ClassVar = None

    def __init__(self, policy):
        self.tokenizer = policy.tokenizer

    def loaded(self):
        return nullcontext()

    def generate(self, requests, settings):
        found = []
        for prompt, budget, seed in requests:
            text = Script.say(self.tokenizer.decode(prompt), seed)
            stopped = text.endswith(settings.stop)
            ids = (*self.tokenizer.encode(text), *[2] * (not stopped))
            stop = "length" if len(ids) > budget else "text" if stopped else "eos"
            found.append(Completion(ids[:budget], (-5.0,) * len(ids[:budget]), stop))
        return found


def scripted(say, tokenizer=None, **settings):
    """A trainer of a byte-level model whose turns are written by `say`."""
    Script.say, tokenizer = say, tokenizer or byte_tokenizer()
    model = network()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return rlkern.Trainer(model, tokenizer, sampler=f"{__name__}:Script", **settings)
