"""Search-R1: GRPO on rollouts that think, search and answer, after a short cold start."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rlkern.models.prefixes import Tokens
from rlkern.objectives.advantages import Shaping
from rlkern.options import InputError, check_count, check_number, option
from rlkern.recipes import search_env as search
from rlkern.recipes.grpo import Episode, GRPOConfig, evaluate_episodes, grpo_work
from rlkern.recipes.search_facts import town_facts
from rlkern.recipes.stages import sft_work, written
from rlkern.retrieval import RetrievalConfig, build_retrievers
from rlkern.retrieval.corpus import read_corpus
from rlkern.rewards.search import SearchWeights, is_correct, retrieved
from rlkern.rollout.rollouts import Rollouts
from rlkern.rollout.trajectory import Span
from rlkern.train.config import changed_default
from rlkern.train.data import Row, read_rows
from rlkern.train.examples import Example, batch_of, digest, encode, hold_out
from rlkern.train.loop import Result, Stage, Work
from rlkern.train.run import Run


@dataclass(frozen=True)
class Config(RetrievalConfig, GRPOConfig):
    group_size: int = changed_default("group_size", 5)
    max_new_tokens: int = changed_default("max_new_tokens", 500)
    max_turns: int = option(4, "turns that may search; one more may only answer")
    max_observation_tokens: int = option(500, "the passages of one search are cut to this")
    outcome_reward: bool = option(True, "reward an exact match")
    format_weight: float = option(0.2, "the format reward; 0 turns it off")
    retrieval_weight: float = option(0.0, "the reward for retrieving a gold answer")
    alpha: float = option(0.0, "the strength of T2T's shaping on the model's own tokens")
    sft_steps: int = option(0, "cold-start steps on template-built demonstrations")
    sft_learning_rate: float = option(5e-5, "the learning rate of those steps")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check()
        check_count("max_turns", self.max_turns)
        check_count("max_observation_tokens", self.max_observation_tokens, at_least=self.top_k)
        check_count("sft_steps", self.sft_steps, at_least=0)
        check_number("sft_learning_rate", self.sft_learning_rate, above=0)
        self.shaping()
        if self.weights() == SearchWeights(0, 0, False):
            raise InputError("the outcome, format and retrieval rewards are all off")
        if self.alpha and not self.outcome_reward:
            raise InputError("alpha shapes the outcome reward, which is off")

    def weights(self) -> SearchWeights:
        return SearchWeights(self.format_weight, self.retrieval_weight, self.outcome_reward)

    def shaping(self) -> Shaping | None:
        budget = self.max_new_tokens * (self.max_turns + 1)
        return Shaping(budget, 0, self.alpha) if self.alpha else None


EXAMPLE = {
    "sft_steps": 6,
    "max_steps": 10,
    "prompts_per_step": 4,
    "max_new_tokens": 48,
    "max_turns": 1,
    "top_k": 1,
    "learning_rate": 1e-5,
}


@dataclass(frozen=True)
class Question(Example):
    question: str
    answers: tuple[str, ...]


def _question(row: Row) -> Question:
    """A chat prompt, as in Search-R1's own files, already holds its instruction."""
    answers = row.texts("golden_answers", "reward_model.ground_truth.target", "answers", "answer")
    prompt = row.prompt("prompt", "question")
    if isinstance(prompt, str):
        return Question(search.INSTRUCTION + prompt, prompt, tuple(answers))
    asked = (
        row.text("question") if row.has("question") else prompt[-1][1].rpartition("Question:")[2]
    )
    return Question(prompt, asked.strip(), tuple(answers))


class Recipe:
    def __init__(self, run: Run, config: Config) -> None:
        self.run, self.config = run, config
        corpus, held = None, None
        if config.data:
            train = list(map(_question, read_rows(config.data, config.columns)))
        else:
            corpus, *parts = town_facts()
            train, held = (
                [_question(Row("the example", {"question": q, "answer": a})) for q, a in part]
                for part in parts
            )
        if config.eval_data:
            held = list(map(_question, read_rows(config.eval_data, config.columns)))
        train, held = hold_out(run, train, held)
        corpus = read_corpus(config.corpus) if config.corpus else corpus
        digest(run, "corpus", corpus or ())
        limits = (config.max_turns, config.max_new_tokens, config.max_observation_tokens)
        self.training, self.evaluating = (
            search.SearchEnvironment(retriever, config.top_k, *limits)
            for retriever in build_retrievers(config, corpus, run.device, config.seed)
        )
        run.load_policy()
        self.train, self.held = encode(run, train, "train"), encode(run, held, "held_out")

    def stages(self) -> list[Stage]:
        run, config, play = self.run, self.config, partial(self._play, self.training)
        grpo = Stage(
            "grpo", partial(grpo_work, run, config, "grpo", self.train, play, config.shaping())
        )
        return [Stage("sft", self._cold_start, None), grpo] if config.sft_steps else [grpo]

    def _cold_start(self) -> Work:
        """Each demonstration searches for the question as asked, and then gives the gold answer."""
        run, config = self.run, self.config
        count = min(len(self.train), config.sft_steps * config.prompts_per_step)
        rows = batch_of(self.train, count, config.seed, 0)
        found = self.training.retriever.search([own.question for own, _ in rows], config.top_k)
        demonstrations = [
            written(
                run.policy,
                prompt,
                Span(
                    f"<think>I will look it up.</think>\n<search>{own.question}</search>", "model"
                ),
                Span(
                    search.information(
                        run.policy.tokenizer, passages, config.max_observation_tokens
                    ),
                    "environment",
                ),
                Span(
                    f"<think>Now I can answer.</think>\n<answer>{own.answers[0]}</answer>", "model"
                ),
                ended=False,
            )
            for (own, prompt), passages in zip(rows, found, strict=True)
        ]
        run.notes["cold_start"] = {"demonstrations": count, "source": "template-built"}
        return sft_work(run, demonstrations, config.sft_steps, config.sft_learning_rate)

    def _play(
        self,
        environment: search.SearchEnvironment,
        rollouts: Rollouts,
        items: Sequence[tuple[Question, Tokens]],
        seeds: Sequence[int],
    ) -> list[Episode]:
        found, episodes = environment.play(rollouts, [tokens for _, tokens in items], seeds), []
        for (question, _), own in zip(items, found, strict=True):
            response, golds = search.response(own), question.answers
            reward, right = (
                self.config.weights().reward(response, golds),
                is_correct(response, golds),
            )
            scores = {"reward": reward, "exact_match": right, "format_rate": response.valid}
            scores |= {"searches": search.searches(own), "retrieved": retrieved(response, golds)}
            shown = {"prompt": question.prompt, "answers": golds, "completion": own.text}
            spans = {"spans": [span._asdict() for span in own.spans]}
            episodes.append(Episode((own,), reward, scores, shown | spans, right))
        return episodes

    def evaluate(self, moment: str) -> list[Result]:
        return evaluate_episodes(self.run, partial(self._play, self.evaluating), self.held, moment)
