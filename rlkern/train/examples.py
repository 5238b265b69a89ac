"""Splits a recipe's examples into training and held-out ones, and orders them for training."""

import hashlib
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from rlkern.models.prefixes import Tokens
from rlkern.models.text import Prompt, encode_prompts
from rlkern.options import InputError
from rlkern.train.config import TrainConfig
from rlkern.train.job import Job
from rlkern.train.run import Run


@dataclass(frozen=True)
class Example:
    prompt: Prompt


E = TypeVar("E", bound=Example)
T = TypeVar("T")
_BATCH = 1024  # prompts that the tokeniser spreads over the cores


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


def digest(job: Job, part: str, items: Iterable[object]) -> None:
    """Notes an input, so that a resumed run can tell that it has changed."""
    own = hashlib.sha256()
    for item in items:
        own.update(ascii(item).encode())
    job.inputs[part] = own.hexdigest()


def encode(job: Job, examples: Sequence[E], part: str) -> list[tuple[E, Tokens]]:
    """Examples with their prompts' tokens. A prompt over the limit is skipped, never cut."""
    config, policy = job.config, job.policy
    limit, cause = config.max_prompt_tokens, "--max-prompt-tokens"
    if policy.max_positions and policy.max_positions - config.max_new_tokens < limit:
        limit = max(0, policy.max_positions - config.max_new_tokens)
        cause = f"the model's {policy.max_positions} positions less --max-new-tokens"
    parts = ([e.prompt for e in examples[i : i + _BATCH]] for i in range(0, len(examples), _BATCH))
    found = (tuple(ids) for prompts in parts for ids in encode_prompts(policy.tokenizer, prompts))
    encoded = list(zip(examples, found, strict=True))
    kept = [(example, tokens) for example, tokens in encoded if len(tokens) <= limit]
    if not kept:
        raise InputError(f"every {part} prompt is over {limit} tokens ({cause})")
    if skipped := len(encoded) - len(kept):
        job.say(f"Skipped {skipped} {part} rows whose prompt is over {limit} tokens ({cause}).")
    job.notes[part] = {"rows": len(kept), "skipped_long_prompts": skipped}
    # Not the tokens, since some chat formats hold the date.
    digest(job, part, (example for example, _ in kept))
    return kept


def step_count(config: TrainConfig, items: int, updates: int = 1) -> int:
    return config.max_steps or -(-items * config.epochs // config.prompts_per_step) * updates


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(count), count)


def batch_of(items: Sequence[T], size: int, seed: int, number: int) -> list[T]:
    """One of an endless series of batches, with a new order in each epoch."""
    places = (divmod(i, len(items)) for i in range(number * size, (number + 1) * size))
    return [items[_order(len(items), seed, epoch)[i]] for epoch, i in places]
