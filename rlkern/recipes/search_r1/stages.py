"""The cold start, and GRPO on searches."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from rlkern.algorithms.grpo import GRPO
from rlkern.algorithms.sft import SFT
from rlkern.messages import Prompt
from rlkern.recipes.search_r1.env import Library
from rlkern.recipes.search_r1.example import Demonstration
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
    """A demonstration searches for the question as asked, and then gives the gold answer.

    `given` has other demonstrations, by question.
    """

    evaluate_before = False

    def __init__(self, library: Library, given: Mapping[str, Demonstration], **settings: Any):
        super().__init__(**settings)
        self.library, self.given = library, given

    def trajectories(self) -> list[Trajectory]:
        trainer, config = self.trainer, self.config
        count = min(len(self.examples), config.max_steps * config.prompts_per_step)
        examples = batch_of(self.examples, count, trainer.config.seed, 0)
        asked = [Demonstration(e.columns["question"], e.columns["answers"][0]) for e in examples]
        shown = [self.given.get(str(plain.query), plain) for plain in asked]
        queries = [query for query, _ in shown if query is not None]
        blocks = dict(zip(queries, self.library.blocks(trainer.policy.chat, queries), strict=True))
        trainer.notes["cold_start"] = {"demonstrations": count, "source": "template-built"}
        return list(map(partial(self._played, blocks), examples, shown))

    def _played(self, blocks: dict[str, str], example: Example, shown: Demonstration) -> Trajectory:
        policy, chat = self.trainer.policy, self.trainer.policy.chat
        trajectory, tokens = Trajectory(example.tokens), partial(chat.text, trusted=True)
        think = "" if chat.opening(example.tokens) else "<think>"
        if shown.query is not None:
            query = chat.defused(shown.query)
            text = f"{think}I will look it up.</think>\n<search>{query}</search>"
            block, think = blocks[shown.query], "<think>"
            trajectory = trajectory.wrote(tokens(text), text, "text").observed(tokens(block), block)
        text = f"{think}Now I can answer.</think>\n<answer>{chat.defused(shown.answer)}</answer>"
        return trajectory.wrote(tokens(text), text, "text").within(policy.max_positions)
