"""Splits a recipe's examples into training and held-out ones, and orders them for training."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import TypeVar

from rlkern.models.policy import Policy, Tokens
from rlkern.models.text import Prompt, encode_prompt
from rlkern.options import InputError
from rlkern.train.config import TrainConfig
from rlkern.train.run import Run


@dataclass(frozen=True)
class Example:
    prompt: Prompt


E = TypeVar("E", bound=Example)
T = TypeVar("T")


def hold_out(run: Run, train: list[E], held: list[E] | None) -> tuple[list[E], list[E]]:
    """No held-out prompt is trained on. The split does not depend on the run's seed."""
    size, rng = run.config.eval_size, random.Random(0)
    if held is None:
        distinct = list({example.prompt: example for example in train}.values())
        held = rng.sample(distinct, min(size, max(1, len(distinct) // 10)))
    elif len(held) > size:
        run.say(f"Evaluating on {size} of the {len(held)} held-out rows (--eval-size).")
        held = rng.sample(held, size)
    prompts = {example.prompt for example in held}
    kept = [example for example in train if example.prompt not in prompts]
    if len(kept) < len(train):
        run.say(f"{len(train) - len(kept)} of {len(train)} rows are held out of training.")
    if not kept:
        raise InputError(f"{run.config.data}: no row is left once the held-out ones are set aside")
    return kept, held


def encode(run: Run, policy: Policy, examples: Sequence[E], part: str) -> list[tuple[E, Tokens]]:
    """Examples with their prompts' tokens. A prompt over the limit is skipped, never cut."""
    config, limit, cause = run.config, run.config.max_prompt_tokens, "--max-prompt-tokens"
    if policy.max_positions and policy.max_positions - config.max_new_tokens < limit:
        limit = max(0, policy.max_positions - config.max_new_tokens)
        cause = f"the model's {policy.max_positions} positions less --max-new-tokens"
    encoded = [(e, tuple(encode_prompt(policy.tokenizer, e.prompt))) for e in examples]
    kept = [(example, tokens) for example, tokens in encoded if len(tokens) <= limit]
    if not kept:
        raise InputError(f"every {part} prompt is over {limit} tokens ({cause})")
    if skipped := len(encoded) - len(kept):
        run.say(f"Skipped {skipped} {part} rows whose prompt is over {limit} tokens ({cause}).")
    run.notes[part] = {"rows": len(kept), "skipped_long_prompts": skipped}
    return kept


def step_count(config: TrainConfig, items: int) -> int:
    return config.max_steps or -(-items * config.epochs // config.prompts_per_step)


def batches(items: Sequence[T], size: int, seed: int) -> Iterator[list[T]]:
    """Batches without end, in a new order each epoch."""
    rng = random.Random(seed)
    stream = (item for _ in count() for item in rng.sample(items, len(items)))
    while True:
        yield list(islice(stream, size))
