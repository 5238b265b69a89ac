"""What the trainer needs of a way to train, and what all of them share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar, Generic

import torch

from rlkern.messages import Message
from rlkern.models.network import Network
from rlkern.ops import LossOutput, linear_logprobs
from rlkern.options import InputError, did_you_mean
from rlkern.rollout.trajectory import Trajectory
from rlkern.train.batches import Batch, S, Sample, head_input, micro_batches
from rlkern.train.config import RunConfig, StageConfig, picked
from rlkern.train.data import Row, Source, read_rows, usable
from rlkern.train.evaluate import Result
from rlkern.train.examples import Example, batch_of

if TYPE_CHECKING:
    from rlkern.train.trainer import Trainer

_LISTED = 10  # skipped rows, on the screen
_ENCODED = 1024  # prompts that the tokeniser spreads over the cores


class Algorithm(Generic[S]):
    """One stage of a run. It gives the trainer batch number n, and the loss of a micro-batch.

    A batch depends on n, the weights and the seed alone, so a run can resume. The trainer calls
    `read` on each row before the model loads, and `prepare` when the stage starts or resumes. A
    stage with no `data` of its own trains on the examples of the run's last stage.
    """

    name = "train"  # in the logs
    Config: ClassVar[Any] = StageConfig
    Sample: ClassVar[Any] = Sample
    step_line: ClassVar[dict[str, str]] = {"loss": "loss"}  # metrics on the screen, by their label
    evaluate_before = True  # whether held-out results are taken before this stage
    shuffled = False  # whether `prepare` makes its items in a random order

    trainer: "Trainer"
    config: Any
    examples: list[Example]  # to train on
    steps: int  # set by `prepare`
    samples: list[S]  # set by `prepare` too, unless `batch` makes its own
    update = 0  # which of a batch's `updates` is being made

    def __init__(self, data: Source | None = None, *, name: str | None = None, **settings: Any):
        known = [entry.name for entry in fields(self.Config)]
        for key in sorted(settings.keys() - known):
            if key in (entry.name for entry in fields(RunConfig)):
                raise InputError(f"{key} is a setting of the whole run; give it to Trainer")
            kind = type(self).__name__
            raise InputError(f"{key} is not a setting of {kind}{did_you_mean(key, known)}")
        self.name = name or self.name
        self.settings = settings if data is None else settings | {"data": data}

    def attach(self, trainer: "Trainer") -> None:
        """A setting that this stage does not give comes from the trainer's."""
        self.trainer = trainer
        self.config = self.Config(**picked(trainer.defaults, self.Config) | self.settings)

    def functions(self) -> dict[str, list[str]]:
        """The names of the user's functions, which a resumed run must keep."""
        return {}

    def read(self, row: Row) -> Example:
        raise NotImplementedError

    def check(self, examples: list[Example]) -> Iterable[str | None]:
        """For each example, a reason to skip it, or None."""
        return [None] * len(examples)

    def read_all(self, source: Source, part: str) -> list[Example]:
        """Rows that teach nothing are skipped, counted and listed."""
        examples, skipped = usable(read_rows(source, self.config.columns), self.read, self.check)
        if skipped:
            self.trainer.notes[f"{part}_skipped_rows"] = skipped
            more = ["(summary.json lists the rest)"] if skipped[_LISTED:] else []
            lines = [f"Skipped {len(skipped)} {part} rows:", *skipped[:_LISTED], *more]
            self.trainer.screen.say("\n  ".join(lines))
        return examples

    def encode(self, examples: Sequence[Example], part: str) -> list[Example]:
        """The examples with their tokens. A prompt over the limit is skipped, never cut."""
        policy, limit, cause = (
            self.trainer.policy,
            self.config.max_prompt_tokens,
            "--max-prompt-tokens",
        )
        reserved = getattr(self.config, "max_new_tokens", 1)
        if policy.max_positions and policy.max_positions - reserved < limit:
            limit, cause = max(0, policy.max_positions - reserved), "the model's positions"
            cause += f", {policy.max_positions}, less --max-new-tokens" if reserved > 1 else ""
        for start in range(0, len(examples), _ENCODED):
            some = examples[start : start + _ENCODED]
            for example, tokens in zip(
                some, policy.chat.prompts([e.prompt for e in some]), strict=True
            ):
                example.tokens = tokens
        kept = [example for example in examples if len(example.tokens) <= limit]
        for example in kept:
            example.trajectories = tuple(self.transcribed(example, r) for r in example.replies)
        kept = [example for example in kept if all(t.length for t in example.trajectories)]
        if not kept:
            raise InputError(f"every {part} prompt is over {limit} tokens ({cause})")
        say = self.trainer.screen.say
        if skipped := len(examples) - len(kept):
            say(f"Skipped {skipped} {part} rows whose prompt is over {limit} tokens ({cause}).")
        if cut := sum(not t.finished for example in kept for t in example.trajectories):
            say(f"Cut {cut} {part} texts to fit the model's {policy.max_positions} positions.")
        self.trainer.notes[part] = {"rows": len(kept), "skipped_long_prompts": skipped}
        return kept

    def transcribed(self, example: Example, reply: Sequence[Message]) -> Trajectory:
        """Given turns as the chat template writes them, cut only where positions run out."""
        chat = self.trainer.policy.chat
        prompt, runs = chat.transcript(example.prompt, reply)
        trajectory = Trajectory(example.tokens if prompt == example.tokens else prompt)
        for tokens, trained in runs:
            trajectory = (
                trajectory.wrote(tokens, "", "eos") if trained else trajectory.observed(tokens, "")
            )
        return trajectory.within(self.trainer.policy.max_positions)

    def planned_tokens(self) -> int:
        """A rough count of the tokens that the stage will train on, from its settings alone."""
        config, first = self.config, self.examples[:_ENCODED]
        given = sum(len(e.tokens) + sum(len(t.completion) for t in e.trajectories) for e in first)
        sampled = getattr(config, "group_size", 0) * getattr(config, "max_new_tokens", 0) // 2
        steps = config.max_steps or config.epoch_steps(len(self.examples)) * self.updates
        return steps * config.prompts_per_step * (given // len(first) + sampled)

    def prepare(self) -> None:
        """Sets `steps`. The policy has the weights that the stage starts from."""
        raise NotImplementedError

    @property
    def updates(self) -> int:
        """The optimiser steps on each batch."""
        return 1

    def batch(self, number: int) -> Batch[S]:
        """This rank's part of a batch: by default, the next of `samples`."""
        size = min(self.config.prompts_per_step, len(self.samples))
        return Batch(list(self.trainer.ranks.share(self.items_of(self.samples, size, number))))

    def loss(self, samples: Sequence[S], normalizer: int) -> LossOutput:
        """A micro-batch's part of the step's loss. `normalizer` sums the step's `count`s."""
        raise NotImplementedError

    def release(self) -> None:
        """Frees what `prepare` made."""

    def evaluate(self, examples: Sequence[Example]) -> list[Result]:
        """A result for each example, over all ranks."""
        raise NotImplementedError

    def preview(self) -> list[tuple[str, Trajectory]]:
        """A few trajectories as they would be trained on, each with a title, for --dry-run."""
        raise NotImplementedError

    def items_of(self, items: Sequence[Any], size: int, number: int) -> list[Any]:
        """Batch `number` of this stage's items, over all ranks."""
        # Runs that began in format 2 shuffled such items again.
        shuffled = self.shuffled and self.trainer.folder.first_format > 2
        return batch_of(items, size, self.trainer.config.seed, number, shuffled=shuffled)

    @torch.no_grad()
    def token_logprobs(
        self,
        network: Network,
        samples: Sequence[Sample],  # type: ignore[valid-type]
        temperature: float = 1.0,
        advance: Callable[[int], None] = lambda count: None,
    ) -> list[list[list[float]]]:
        """The log-probs of the model's own tokens, for each trajectory of each sample."""
        trainer, found = self.trainer, [list[list[float]]() for _ in samples]
        options = {"temperature": temperature, **trainer.head_options}
        with trainer.policy.autocast(), trainer.clock.phase("reference"):
            for indices in micro_batches(network, samples, trainer.config.micro_batch_tokens):
                *inputs, mask = head_input(network, [samples[i] for i in indices])
                rows = linear_logprobs(*inputs, mask=mask, **options).logprobs.tolist()
                for place, i in enumerate(indices):
                    pairs = zip(rows[place :: len(indices)], samples[i].trajectories, strict=True)
                    found[i] = [row[: trajectory.length] for row, trajectory in pairs]
                advance(len(indices))
        return found

    def policy_logprobs(
        self, rows: Sequence[tuple[Trajectory, ...]], title: str
    ) -> list[list[list[float]]]:
        """`token_logprobs` under the policy as it is now, with the work shared by all ranks."""
        trainer = self.trainer
        mine = [Sample(trajectories, 1) for trajectories in trainer.ranks.share(rows)]
        with trainer.ranks.in_step():
            network = trainer.policy.frozen(copied=False)
        with trainer.screen.progress(title, len(mine)) as advance:
            found = self.token_logprobs(network, mine, advance=advance)
        return trainer.ranks.gather(found)
