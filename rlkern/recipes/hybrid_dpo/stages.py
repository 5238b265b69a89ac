"""DPO on ranked explanations, and the fine-tuning before it."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

from rlkern.algorithms.dpo import DPO, Pair
from rlkern.algorithms.episodes import held_out_share, play, result
from rlkern.algorithms.sft import SFT
from rlkern.messages import Prompt
from rlkern.options import InputError
from rlkern.recipes.hybrid_dpo.config import HybridConfig
from rlkern.recipes.hybrid_dpo.judges import Judges
from rlkern.recipes.hybrid_dpo.questions import Question, columns, read_question
from rlkern.recipes.hybrid_dpo.ranking import Candidate, Group, Ranker, candidate_rows, explanation
from rlkern.rewards.explanations import REWARDS, Signals
from rlkern.rollout.env import Env
from rlkern.rollout.runner import derived_seed
from rlkern.rollout.trajectory import Trajectory
from rlkern.rollout.user_code import user_code
from rlkern.train.data import Row, holds_pairs
from rlkern.train.data.prompts import build_prompt
from rlkern.train.evaluate import Result
from rlkern.train.examples import Example, batch_of

_CANDIDATES = 64  # that a rank samples and scores before they are kept


def _questions(examples: Iterable[Example]) -> list[Question]:
    return [example.columns["question"] for example in examples]


class RankedDPO(DPO):
    """DPO on the model's own best and worst explanations. A file may hold ready-made pairs."""

    Config = HybridConfig

    @cached_property
    def judges(self) -> Judges:
        return Judges(self.config, self.trainer.ranks.device).loaded()

    def read(self, row: Row) -> Example:
        if holds_pairs(row):
            example = super().read(row)
            example.prompt = example.question
            return example
        if self.config.margin_column or self.config.weight_column:
            raise row.error("margin_column and weight_column need ready-made pairs")
        question = read_question(row, self.config.instruction)
        prompt = build_prompt(row, [{"role": "user", "content": question.prompt}], plain=True)
        return Example(prompt, {"question": question}, asked=Prompt.of(question.statement))

    def read_all(self, source: Any, part: str) -> list[Example]:
        examples = super().read_all(source, part)
        if len({bool(example.replies) for example in examples}) > 1:
            raise InputError(f"{source}: some rows are pairs, and others are questions")
        explained = (e.replies or e.columns["question"].explanations for e in examples)
        if part == "train" and self.config.sft_epochs and not any(explained):
            raise InputError(f"{source}: --sft-epochs needs an 'explanation' column")
        return examples

    def encode(self, examples: Sequence[Example], part: str) -> list[Example]:
        if not examples[0].replies:
            _ = self.judges  # now, so that a wrong name stops the run before it starts
        return super().encode(examples, part)

    def pairs(self) -> list[Pair]:
        if self.examples[0].replies:
            return super().pairs()
        config, self.shuffled = self.config, True
        needed = (
            config.max_steps * config.prompts_per_step if config.max_steps else len(self.examples)
        )
        questions = min(len(self.examples), config.max_questions or len(self.examples))

        def enough(kept: list[Any]) -> bool:
            count, dropped = len(kept[0]), kept[1]["pairs"]["dropped"]
            return count >= needed or count + sum(dropped.values()) >= questions

        sample = partial(self._sampled_pairs, needed)
        sampled, notes = self.trainer.folder.kept("pairs", sample, enough)
        self.trainer.notes |= notes
        return [
            Pair(tuple(Trajectory(tuple(prompt)).wrote(tuple(text), "", "eos") for text in both))
            for prompt, *both in sampled
        ]

    def _sampled_pairs(self, needed: int) -> tuple[list[Any], dict[str, Any]]:
        """Each pair's prompt, chosen and rejected tokens, and counts for the summary."""
        trainer, config, folder = self.trainer, self.config, self.trainer.folder
        rows = batch_of(self.examples, len(self.examples), trainer.config.seed, 0)
        rows, ranker, groups = (
            rows[: config.max_questions],
            Ranker(config.reward, config.min_gap, balance=config.balance),
            list[Group](),
        )
        size = max(1, (trainer.config.sample_batch_size or _CANDIDATES) // config.group_size)
        size = min(size * trainer.ranks.count, 2 * needed)
        with trainer.screen.progress("candidates", len(rows)) as advance:
            while (start := len(groups)) < len(rows):
                sample = partial(self._candidates, rows[start : start + size], start)
                kept = folder.kept(f"candidates/{start}", sample)
                for question, group in zip(
                    _questions(rows[start : start + len(kept)]), kept, strict=True
                ):
                    candidates = [Candidate(Trajectory.from_json(t), Signals(*s)) for t, s in group]
                    groups.append(Group(question, candidates))
                ranking = ranker.add(groups[start:])
                advance(len(kept), f"{len(ranking.pairs)} pairs")
                if len(ranking.pairs) >= needed:
                    break
        folder.write_rows("candidates.jsonl", candidate_rows(groups))
        folder.write_rows("pairs.jsonl", ranking.rows())
        if not ranking.pairs:
            raise InputError(f"there is nothing to train on: {ranking.describe()}")
        trainer.screen.say(f"{ranking.describe()}.")
        counts = {"reward": ranking.reward, "kept": len(ranking.pairs), "dropped": ranking.dropped}
        truncated = sum(trainer.ranks.gather([self.judges.nli.truncated]))
        pairs = [(a.trajectory, b.trajectory) for _, a, b in ranking.pairs]
        notes = {"pairs": counts, "truncated_premises": truncated}
        return [(a.prompt, a.completion, b.completion) for a, b in pairs], notes

    def _candidates(self, rows: Sequence[Example], first: int) -> list[list[tuple[Any, Signals]]]:
        """For each row, each candidate's trajectory as JSON, and its signals."""
        trainer, config, size = self.trainer, self.config, self.config.group_size
        mine = trainer.ranks.share([row for row in rows for _ in range(size)])
        keys = trainer.ranks.share([(first + i, j) for i in range(len(rows)) for j in range(size)])
        seeds = [derived_seed(trainer.config.seed, "candidates", key) for key in keys]
        found = [env.episode.trajectory for env in play(self, Env, mine, seeds, config.temperature)]
        wanted = REWARDS["additive" if config.reward == "auto" else config.reward].uses
        texts = [explanation(trajectory) for trajectory in found]
        with user_code("the verifier"):
            signals = self.judges.signals(*columns(_questions(mine)), texts, wanted)
        every = trainer.ranks.gather(zip(map(asdict, found), signals, strict=True))
        return [every[start : start + size] for start in range(0, len(every), size)]

    def evaluate(self, examples: Sequence[Example]) -> list[Result]:
        start, (mine, seeds) = time.perf_counter(), held_out_share(self, examples)
        envs = play(self, Env, mine, seeds, self.config.held_out_temperature, "evaluate")
        timing = {"seconds": (time.perf_counter() - start) / max(1, len(envs))}
        scores: list[dict[str, float]] = [{}] * len(envs)
        if envs and not examples[0].replies:
            texts = [explanation(env.episode.trajectory) for env in envs]
            with user_code("the verifier"):
                scores = self.judges.metrics(*columns(_questions(mine)), texts)
        rows = zip(envs, scores, strict=True)
        results = self.trainer.ranks.gather(result(env.episode, s | timing) for env, s in rows)
        if examples[0].replies:
            for found, likelihoods in zip(results, super().evaluate(examples), strict=True):
                found.metrics.update(likelihoods.metrics)
        return results

    def preview(self) -> list[tuple[str, Trajectory]]:
        if self.examples[0].replies:
            return super().preview()
        (group,) = self._candidates(self.examples[:1], 0)
        return [(f"a candidate with {signals}", Trajectory.from_json(t)) for t, signals in group]


class BestExplanations(SFT):
    """Fine-tunes on each row's best explanation, or on each pair's chosen reply."""

    def trajectories(self) -> list[Trajectory]:
        if self.examples[0].replies:
            return super().trajectories()
        return [
            self.transcribed(example, [{"role": "assistant", "content": best.text}])
            for example in self.examples
            for best in example.columns["question"].explanations[:1]
        ]

    def prepare(self) -> None:
        super().prepare()
        self.steps = min(self.steps, self.config.epoch_steps(len(self.samples)))
