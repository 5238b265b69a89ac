"""Hybrid-DPO: sample explanations, rank them by NLI and a verifier, and run DPO on the pairs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlkern.models.prefixes import Tokens
from rlkern.objectives.preference import PreferenceSettings
from rlkern.options import InputError, check_choice, check_count, check_number, option
from rlkern.recipes.grpo import Episode, evaluate_episodes
from rlkern.recipes.pair_files import Pair, holds_pairs, read_pair
from rlkern.recipes.questions import Question, columns, read_question
from rlkern.recipes.ranking import Candidate, Group, Ranker, candidate_rows
from rlkern.recipes.stages import dpo_work, pair_logprobs, sft_work, written
from rlkern.rewards.explanations import REWARDS
from rlkern.rewards.judges import JudgeConfig, Judges
from rlkern.rollout.rollouts import Rollouts, derived_seed
from rlkern.rollout.trajectory import Span, Trajectory
from rlkern.train.config import TrainConfig, changed_default
from rlkern.train.data import read_rows
from rlkern.train.examples import batch_of, encode, hold_out, step_count
from rlkern.train.loop import Result, Stage, Work
from rlkern.train.run import Run


@dataclass(frozen=True)
class Config(JudgeConfig, TrainConfig):
    group_size: int = changed_default("group_size", 3)
    max_new_tokens: int = changed_default("max_new_tokens", 300)
    temperature: float = changed_default("temperature", 0.7)
    learning_rate: float = changed_default("learning_rate", 5e-6)
    top_p: float = option(0.9, "candidates are drawn from this nucleus")
    instruction: str = option(
        "Explain in one or two sentences why this answer is correct.", "follows each question"
    )
    reward: str = option("auto", f"auto, {', '.join(REWARDS)}")
    min_gap: float = option(0.05, "the least difference in reward that makes a pair")
    max_questions: int | None = option(None, "sample candidates for at most this many")
    beta: float = option(0.1, "DPO's inverse temperature")
    loss_type: str = option("sigmoid", "as in dpo_loss")
    sft_weight: float = option(0.0, "the weight of the chosen text's NLL in the DPO loss")
    sft_epochs: int = option(0, "passes over the data's own explanations, before DPO")
    sft_learning_rate: float = option(2e-5, "the learning rate of those passes")

    def __post_init__(self) -> None:
        super().__post_init__()
        PreferenceSettings(self.loss_type, self.beta, sft_weight=self.sft_weight)
        check_choice("reward", self.reward, ("auto", *REWARDS))
        check_number("top_p", self.top_p, above=0, at_most=1)
        check_number("min_gap", self.min_gap, at_least=0)
        check_number("sft_learning_rate", self.sft_learning_rate, above=0)
        check_count("sft_epochs", self.sft_epochs, at_least=0)
        if self.max_questions is not None:
            check_count("max_questions", self.max_questions)


EXAMPLE = {"max_new_tokens": 48, "epochs": 2, "learning_rate": 1e-5}
_EXAMPLE_DATA = str(Path(__file__).with_name("questions-train.jsonl"))
_EXAMPLE_EVAL = str(Path(__file__).with_name("questions-test.jsonl"))


class Recipe:
    """Either file may hold questions or ready-made pairs."""

    def __init__(self, run: Run, config: Config) -> None:
        self.run, self.config = run, config
        eval_data = config.eval_data or (None if config.data else _EXAMPLE_EVAL)
        train = self._read(config.data or _EXAMPLE_DATA, explained=config.sft_epochs > 0)
        parts = hold_out(run, train, self._read(eval_data) if eval_data else None)
        run.load_policy()
        self.train = encode(run, parts[0], "train")
        self.held = encode(run, parts[1], "held_out")
        if any(isinstance(part[0], Question) for part in parts):
            self.judges = Judges(config, run.device).loaded()

    def _read(self, path: str, *, explained: bool = False) -> list[Any]:
        rows = read_rows(path, self.config.columns)
        if holds_pairs(rows[0]):
            return [read_pair(row) for row in rows]
        questions = [read_question(row, self.config.instruction) for row in rows]
        if explained and not any(question.explanations for question in questions):
            raise InputError(f"{path}: --sft-epochs needs an 'explanation' column")
        return questions

    def _written(
        self, rows: Sequence[tuple[Tokens, Sequence[str]]]
    ) -> list[tuple[Trajectory, ...]]:
        policy = self.run.policy
        units = [tuple(written(policy, p, Span(t, "model")) for t in texts) for p, texts in rows]
        if cut := sum(not trajectory.finished for unit in units for trajectory in unit):
            self.run.say(f"Cut {cut} texts to fit the model's {policy.max_positions} positions.")
        return units

    def stages(self) -> list[Stage]:
        if self.config.sft_epochs:
            return [Stage("sft", self._sft), Stage("dpo", self._dpo, None)]
        return [Stage("dpo", self._dpo)]

    def _sft(self) -> Work:
        config, ready = self.config, isinstance(self.train[0][0], Pair)
        rows = [
            (prompt, [example.chosen if ready else example.explanations[0].text])
            for example, prompt in self.train
            if ready or example.explanations
        ]
        texts = [trajectory for (trajectory,) in self._written(rows)]
        steps = step_count(replace(config, epochs=config.sft_epochs, max_steps=None), len(texts))
        steps = min(steps, config.max_steps or steps)
        return sft_work(self.run, texts, steps, config.sft_learning_rate)

    def _dpo(self) -> Work:
        if isinstance(self.train[0][0], Pair):
            pairs = self._ready_pairs(self.train)
        else:
            sampled, notes = self.run.kept("pairs", self._sampled_pairs)
            self.run.notes |= notes
            pairs = [
                tuple(Trajectory(tuple(prompt)).wrote(tuple(own), "", "eos") for own in both)
                for prompt, *both in sampled
            ]
        options = {name: getattr(self.config, name) for name in ("beta", "loss_type", "sft_weight")}
        return dpo_work(self.run, pairs, **options)

    def _ready_pairs(self, rows: Sequence[tuple[Pair, Tokens]]) -> list[tuple[Trajectory, ...]]:
        return self._written([(prompt, [pair.chosen, pair.rejected]) for pair, prompt in rows])

    def _sampled_pairs(self) -> tuple[list[tuple[Tokens, ...]], dict[str, Any]]:
        """Each pair's prompt, chosen and rejected tokens, and counts for the summary."""
        run, config = self.run, self.config
        rows = batch_of(self.train, len(self.train), config.seed, 0)[: config.max_questions]
        needed = config.max_steps * config.prompts_per_step if config.max_steps else len(rows)
        size = min(max(1, config.sample_batch_size // config.group_size) * run.count, 2 * needed)
        ranker, groups = Ranker(config.reward, config.min_gap), []
        with run.progress("candidates", len(rows)) as advance:
            for start in range(0, len(rows), size):
                groups += self._candidates(rows[start : start + size], start)
                ranking = ranker.add(groups[start:])
                advance(len(groups) - start, f"{len(ranking.pairs)} pairs")
                if len(ranking.pairs) >= needed:
                    break
        run.write_rows("candidates.jsonl", candidate_rows(groups))
        run.write_rows("pairs.jsonl", ranking.rows())
        if not ranking.pairs:
            raise InputError(f"there is nothing to train on: {ranking.describe()}")
        run.say(f"{ranking.describe()}.")
        counts = {"reward": ranking.reward, "kept": len(ranking.pairs), "dropped": ranking.dropped}
        truncated = sum(run.gather([self.judges.nli.truncated]))
        pairs = [(a.trajectory, b.trajectory) for _, a, b in ranking.pairs]
        notes = {"pairs": counts, "truncated_premises": truncated}
        return [(a.prompt, a.completion, b.completion) for a, b in pairs], notes

    def _candidates(self, rows: Sequence[tuple[Question, Tokens]], first: int) -> list[Group]:
        run, config, size = self.run, self.config, self.config.group_size
        mine = run.share([row for row in rows for _ in range(size)])
        keys = run.share([(first + i, j) for i in range(len(rows)) for j in range(size)])
        seeds = [derived_seed(config.seed, "candidates", key) for key in keys]
        with run.rollouts(config.temperature, config.top_p) as rollouts:
            found = rollouts.sample([prompt for _, prompt in mine], seeds, config.max_new_tokens)
        wanted = REWARDS["additive" if config.reward == "auto" else config.reward].uses
        texts = [trajectory.text for trajectory in found]
        signals = self.judges.signals(*columns([question for question, _ in mine]), texts, wanted)
        every = run.gather(map(Candidate, found, signals))
        return [Group(q, every[i * size : (i + 1) * size]) for i, (q, _) in enumerate(rows)]

    def _play(
        self, rollouts: Rollouts, rows: Sequence[tuple[Any, Tokens]], seeds: Sequence[int]
    ) -> list[Episode]:
        start, examples = time.perf_counter(), [example for example, _ in rows]
        found = rollouts.sample([prompt for _, prompt in rows], seeds, self.config.max_new_tokens)
        timing = {"seconds": (time.perf_counter() - start) / len(rows)}
        scores: list[dict[str, float]] = [{}] * len(rows)
        if isinstance(examples[0], Question):
            scores = self.judges.metrics(*columns(examples), [own.text for own in found])
        return [
            Episode((own,), 0, score | timing, {"prompt": example.prompt, "completion": own.text})
            for example, own, score in zip(examples, found, scores, strict=True)
        ]

    def evaluate(self, moment: str) -> list[Result]:
        results = evaluate_episodes(self.run, self._play, self.held, moment, self.config.top_p)
        if isinstance(self.held[0][0], Pair):
            sums = pair_logprobs(self.run, self._ready_pairs(self.held), "held-out pairs")
            for result, (a, b) in zip(results, sums, strict=True):
                result.scores.update({"accuracy": float(a > b), "logps/margin": a - b})
        return results
