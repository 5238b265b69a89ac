"""DPO and its relatives, against the model that the stage starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch

from rlkern.algorithms.config import DPOConfig
from rlkern.models.padding import on_device, pad
from rlkern.ops import LossOutput, dpo_loss
from rlkern.rollout.trajectory import Trajectory
from rlkern.train.algorithm import Algorithm
from rlkern.train.batches import Sample, head_input
from rlkern.train.data import Row, read_pair
from rlkern.train.evaluate import Result
from rlkern.train.examples import Example, batch_of, digest


@dataclass(frozen=True)
class Pair(Sample):
    """A chosen trajectory and a rejected one."""

    count: int = 1
    margin: float = 0.0
    weight: float = 1.0
    reference: Sequence[Any] = ()  # the log-prob of each, or with ld_alpha of each token

    @property
    def key(self) -> str:
        return digest(str((t.prompt, t.completion)) for t in self.trajectories)[:24]


class DPO(Algorithm[Pair]):
    """Trains on pairs of a chosen and a rejected reply.

    The reference's log-probs are computed when the stage starts, and are all that is kept of it.
    """

    name = "dpo"
    Config: ClassVar[Any] = DPOConfig
    Sample = Pair
    step_line = {"accuracy": "rewards/accuracies", "margin": "rewards/margins", "loss": "loss"}  # noqa: RUF012

    def read(self, row: Row) -> Example:
        asked, *replies = read_pair(row)
        names = {"margin": self.config.margin_column, "weight": self.config.weight_column}
        numbers = {key: row.number(column.lower()) for key, column in names.items() if column}
        if numbers.get("weight", 0) < 0:
            raise row.error(f"{names['weight']!r} must be at least 0")
        prompt = asked.with_instruction(self.config.instruction)
        return Example(prompt, numbers, replies=tuple(replies), asked=asked)

    def pairs(self) -> list[Pair]:
        """What to train on. Override it to make pairs when the stage starts."""
        return [Pair(example.trajectories, **example.columns) for example in self.examples]

    def prepare(self) -> None:
        config, folder, pairs = self.config, self.trainer.folder, self.pairs()
        self.steps = config.max_steps or config.epoch_steps(len(pairs))
        count = min(len(pairs), self.steps * config.prompts_per_step)
        if folder.first_format == 2 and config.max_steps:  # it chose its pairs, then their order
            pairs = batch_of(pairs, count, self.trainer.config.seed, 0)
        used = {pair.key: pair.trajectories for pair in self.items_of(pairs, count, 0)}

        def references() -> dict[str, Any]:
            found = self.policy_logprobs(list(used.values()), "reference")
            summed = found if config.ld_alpha != 1 else [list(map(sum, both)) for both in found]
            return dict(zip(used, summed, strict=True))

        kept = folder.kept("references", references, lambda known: used.keys() <= known.keys())
        self.samples = [replace(pair, reference=kept.get(pair.key, ())) for pair in pairs]

    def loss(self, samples: Sequence[Pair], normalizer: int) -> LossOutput:
        config, policy = self.config, self.trainer.policy

        def vector(values: Sequence[float]) -> torch.Tensor:
            return on_device(values, policy.device, torch.float32)

        rows = [pair.reference[side] for side in (0, 1) for pair in samples]
        per_token = config.ld_alpha != 1
        return dpo_loss(
            *head_input(policy, samples),
            pad(rows, policy.device, dtype=np.float32)[0] if per_token else vector(rows),
            margins=vector([pair.margin for pair in samples]) if config.margin_column else None,
            weights=vector([pair.weight for pair in samples]) if config.weight_column else None,
            normalizer=normalizer,
            **config.loss_options | self.trainer.head_options,
        )

    def evaluate(self, examples: Sequence[Example]) -> list[Result]:
        found = self.policy_logprobs([example.trajectories for example in examples], "evaluate")
        margins = [sum(chosen) - sum(rejected) for chosen, rejected in found]
        return [
            Result({"accuracy": float(margin > 0), "logps/margin": margin}, example.record())
            for example, margin in zip(examples, margins, strict=True)
        ]

    def preview(self) -> list[tuple[str, Trajectory]]:
        return [
            (f"{side} reply of pair {i}", trajectory)
            for i, example in enumerate(self.examples[:2], 1)
            for side, trajectory in zip(("chosen", "rejected"), example.trajectories, strict=True)
        ]
