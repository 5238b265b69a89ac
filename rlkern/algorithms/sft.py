"""Supervised fine-tuning, on the model's own turns of given conversations."""

from collections.abc import Sequence
from typing import Any

from rlkern.ops import LossOutput, sft_loss
from rlkern.rollout.tools import Tool, with_tools
from rlkern.rollout.trajectory import Trajectory
from rlkern.train.algorithm import Algorithm
from rlkern.train.batches import Sample, head_input
from rlkern.train.data import Row, Source, read_conversation
from rlkern.train.evaluate import Result
from rlkern.train.examples import Example


class SFT(Algorithm[Sample]):
    """Trains on conversations, or on prompts with their completions.

    `tools` are shown to the model as GRPO shows them, so that a cold start can teach their use.
    """

    name = "sft"

    def __init__(self, data: Source | None = None, *, tools: Sequence[Tool] = (), **settings: Any):
        super().__init__(data, **settings)
        self.tools = tools

    def read(self, row: Row) -> Example:
        asked, reply = read_conversation(row)
        prompt = with_tools(asked.with_instruction(self.config.instruction), self.tools)
        return Example(prompt, {}, replies=(reply,), asked=asked)

    def trajectories(self) -> list[Trajectory]:
        """What to train on. Override it to make demonstrations when the stage starts."""
        return [example.trajectories[0] for example in self.examples]

    def prepare(self) -> None:
        self.samples = [Sample((t,), t.length) for t in self.trajectories() if t.length]
        self.steps = self.config.max_steps or self.config.epoch_steps(len(self.samples))

    def loss(self, samples: Sequence[Sample], normalizer: int) -> LossOutput:
        inputs = head_input(self.trainer.policy, samples)
        return sft_loss(*inputs, normalizer=normalizer, **self.trainer.head_options)

    def evaluate(self, examples: Sequence[Example]) -> list[Result]:
        found = self.policy_logprobs([example.trajectories for example in examples], "evaluate")
        return [
            Result({"loss": -sum(logprobs) / max(1, len(logprobs))}, example.record())
            for example, (logprobs,) in zip(examples, found, strict=True)
        ]

    def preview(self) -> list[tuple[str, Trajectory]]:
        return [(f"example {i}", t) for i, t in enumerate(self.trajectories()[:2], 1)]
