"""Hybrid-DPO: sample explanations, rank them by NLI and a verifier, and run DPO on the pairs."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlkern.models.policy import Policy, Tokens
from rlkern.objectives.preference import PreferenceSettings
from rlkern.options import InputError, check_choice, check_count, check_number, option
from rlkern.recipes.pair_files import Pair, holds_pairs, read_pair
from rlkern.recipes.questions import Question, columns, read_question
from rlkern.recipes.ranking import Candidate, Group, Ranker, Ranking
from rlkern.recipes.stages import dpo_stage, pair_logprobs, sft_stage, written
from rlkern.rewards.explanations import REWARDS
from rlkern.rewards.judges import JudgeConfig, Judges
from rlkern.rollout import Trajectory
from rlkern.train.config import TrainConfig, changed_default
from rlkern.train.data import read_rows
from rlkern.train.examples import encode, hold_out
from rlkern.train.loop import Stage
from rlkern.train.report import Samples, by_name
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
        self.policy = Policy.load(config.model, run.accelerator.device)
        self.train = encode(run, self.policy, parts[0], "train")
        self.held = encode(run, self.policy, parts[1], "held_out")
        if any(isinstance(part[0], Question) for part in parts):
            self.judges = Judges(config, run.accelerator.device).loaded()

    def _read(self, path: str, *, explained: bool = False) -> list[Any]:
        rows = read_rows(path)
        if holds_pairs(rows[0]):
            return [read_pair(row) for row in rows]
        questions = [read_question(row, self.config.instruction) for row in rows]
        if explained and not any(question.explanations for question in questions):
            raise InputError(f"{path}: --sft-epochs needs an 'explanation' column")
        return questions

    def _written(
        self, rows: Sequence[tuple[Tokens, Sequence[str]]]
    ) -> list[tuple[Trajectory, ...]]:
        units = [tuple(written(self.policy, p, t) for t in texts) for p, texts in rows]
        if cut := sum(not trajectory.finished for unit in units for trajectory in unit):
            self.run.say(
                f"Cut {cut} texts to fit the model's {self.policy.max_positions} positions."
            )
        return units

    def stages(self) -> Iterator[Stage]:
        run, config, ready = self.run, self.config, isinstance(self.train[0][0], Pair)
        if config.sft_epochs:
            rows = [
                (prompt, [example.chosen if ready else example.explanations[0].text])
                for example, prompt in self.train
                if ready or example.explanations
            ]
            texts = [trajectory for (trajectory,) in self._written(rows)]
            yield sft_stage(run, self.policy, texts, config.sft_epochs, config.sft_learning_rate)
        pairs = self._ready_pairs(self.train) if ready else self._sampled_pairs()
        options = {name: getattr(config, name) for name in ("beta", "loss_type", "sft_weight")}
        yield dpo_stage(run, self.policy, pairs, **options)
        if hasattr(self, "judges"):
            run.notes["truncated_premises"] = sum(run.gather([self.judges.nli.truncated]))

    def _ready_pairs(self, rows: Sequence[tuple[Pair, Tokens]]) -> list[tuple[Trajectory, ...]]:
        return self._written([(prompt, [pair.chosen, pair.rejected]) for pair, prompt in rows])

    def _sampled_pairs(self) -> list[tuple[Trajectory, ...]]:
        run, config = self.run, self.config
        rows = random.Random(config.seed).sample(self.train, len(self.train))[
            : config.max_questions
        ]
        needed = config.max_steps * config.prompts_per_step if config.max_steps else len(rows)
        size = max(1, config.sample_batch_size // config.group_size) * run.accelerator.num_processes
        size = min(size, 2 * needed)
        ranker = Ranker(config.reward, config.min_gap)
        with run.progress("candidates", len(rows)) as advance:
            for start in range(0, len(rows), size):
                groups = self._candidates(rows[start : start + size])
                ranking = ranker.add(groups)
                advance(len(groups), f"{len(ranking.pairs)} pairs")
                if len(ranking.pairs) >= needed:
                    break
        self._record(ranking)
        if not ranking.pairs:
            raise InputError(f"there is nothing to train on: {ranking.describe()}")
        run.say(f"{ranking.describe()}.")
        return [(chosen.trajectory, rejected.trajectory) for _, chosen, rejected in ranking.pairs]

    def _candidates(self, rows: Sequence[tuple[Question, Tokens]]) -> list[Group]:
        run, config, size = self.run, self.config, self.config.group_size
        mine = [row for row in run.share(rows) for _ in range(size)]
        trajectories = run.sample(self.policy, [prompt for _, prompt in mine], top_p=config.top_p)
        wanted = REWARDS["additive" if config.reward == "auto" else config.reward].uses
        texts = [trajectory.text for trajectory in trajectories]
        signals = self.judges.signals(*columns([question for question, _ in mine]), texts, wanted)
        found = run.gather(map(Candidate, trajectories, signals))
        groups = [Group(q, found[i * size : (i + 1) * size]) for i, (q, _) in enumerate(rows)]
        run.append(
            "candidates.jsonl",
            (
                {"prompt": question.prompt, "answer": question.answer, "explanation": own.text}
                | {"finished": own.finished}
                | {
                    name: value
                    for name, value in signals._asdict().items()
                    if not math.isnan(value)
                }
                for question, candidates in groups
                for own, signals in candidates
            ),
        )
        return groups

    def _record(self, ranking: Ranking) -> None:
        reward = REWARDS[ranking.reward]
        self.run.notes["pairs"] = {
            "reward": ranking.reward,
            "kept": len(ranking.pairs),
            "dropped": dict(ranking.dropped),
        }
        self.run.append(
            "pairs.jsonl",
            (
                {
                    "prompt": question.prompt,
                    "chosen": chosen.trajectory.text,
                    "rejected": rejected.trajectory.text,
                    "chosen_reward": reward(chosen.signals),
                    "rejected_reward": reward(rejected.signals),
                }
                for question, chosen, rejected in ranking.pairs
            ),
        )

    def evaluate(self, moment: str) -> Samples:
        run, mine = self.run, self.run.share(self.held)
        with run.progress(f"evaluate {moment}", len(mine)) as advance:
            prompts, start = [prompt for _, prompt in mine], time.perf_counter()
            own = run.sample(
                self.policy, prompts, top_p=self.config.top_p, evaluating=True, advance=advance
            )
            seconds = (time.perf_counter() - start) / max(1, len(mine))
        if isinstance(self.held[0][0], Pair):
            pairs = self._ready_pairs(self.held)
            sums = run.share(pair_logprobs(run, self.policy, pairs, "held-out pairs"))
            scores = [{"accuracy": float(a > b), "logps/margin": a - b} for a, b in sums]
        else:
            scores = self.judges.metrics(
                *columns([question for question, _ in mine]), [t.text for t in own]
            )
        measured = run.gather(
            (
                trajectory.text,
                {**score, "mean_length": len(trajectory.completion), "seconds": seconds},
            )
            for trajectory, score in zip(own, scores, strict=True)
        )
        rows = zip(self.held, measured, strict=True)
        run.append(
            f"eval-{moment}.jsonl",
            ({"prompt": e.prompt, "completion": text, **score} for (e, _), (text, score) in rows),
        )
        return by_name([score for _, score in measured])
