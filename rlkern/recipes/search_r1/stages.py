"""The cold start, and GRPO on searches."""

from functools import partial
from typing import Any

from rlkern.algorithms.grpo import GRPO
from rlkern.algorithms.sft import SFT
from rlkern.messages import Prompt
from rlkern.recipes.search_r1.env import Library
from rlkern.rollout.trajectory import Trajectory
from rlkern.train.data import Row, read_prompt
from rlkern.train.examples import Example, batch_of

_ANSWERS = ("golden_answers", "reward_model.ground_truth.target", "answers", "answer")


class Search(GRPO):
    def columns(self, row: Row) -> dict[str, Any]:
        answers, prompt = row.texts(*_ANSWERS), read_prompt(row, "prompt", "question")
        question = prompt.messages[-1]["content"]
        if not prompt.plain:
            question = (
                row.text("question") if row.has("question") else question.rpartition("Question:")[2]
            )
        return {"prompt": prompt.written, "question": question.strip(), "answers": answers}

    def read(self, row: Row) -> Example:
        example = super().read(row)
        example.asked = Prompt.of(example.columns["question"])
        return example


class ColdStart(SFT):
    """Each demonstration searches for the question as asked, and then gives the gold answer."""

    evaluate_before = False

    def __init__(self, library: Library, **settings: Any) -> None:
        super().__init__(**settings)
        self.library = library

    def trajectories(self) -> list[Trajectory]:
        trainer, config = self.trainer, self.config
        count = min(len(self.examples), config.max_steps * config.prompts_per_step)
        examples = batch_of(self.examples, count, trainer.config.seed, 0)
        blocks = self.library.blocks(trainer.policy.chat, [e.columns["question"] for e in examples])
        trainer.notes["cold_start"] = {"demonstrations": count, "source": "template-built"}
        return list(map(self._demonstration, examples, blocks))

    def _demonstration(self, example: Example, block: str) -> Trajectory:
        policy, chat = self.trainer.policy, self.trainer.policy.chat
        question, answer = map(
            chat.defused, (example.columns["question"], example.columns["answers"][0])
        )
        opened = "" if chat.opening(example.tokens) else "<think>"
        search = f"{opened}I will look it up.</think>\n<search>{question}</search>"
        finish = f"<think>Now I can answer.</think>\n<answer>{answer}</answer>"
        tokens = partial(chat.text, trusted=True)
        trajectory = Trajectory(example.tokens).wrote(tokens(search), search, "text")
        trajectory = trajectory.observed(tokens(block), block).wrote(tokens(finish), finish, "text")
        return trajectory.within(policy.max_positions)
