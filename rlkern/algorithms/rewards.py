"""Scores finished episodes with weighted reward functions, which are called as TRL calls them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from rlkern.algorithms.config import MATH
from rlkern.options import InputError, check_number, imported
from rlkern.rewards.answers import math_verdicts
from rlkern.rewards.checks import checked_numbers
from rlkern.rollout.env import Env, Episode
from rlkern.rollout.user_code import name_of, results, user_code
from rlkern.train.examples import Example

Reward = str | Callable[..., Any]


def _arguments(examples: Sequence[Example], envs: Sequence[Env]) -> dict[str, Any]:
    episodes = [env.episode for env in envs]

    def log_metric(name: str, value: float) -> None:
        for episode in episodes:
            episode.metrics[name] = float(value)

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for episode, value in zip(episodes, values, strict=True):
            episode.log[column] = value

    names = dict.fromkeys(name for example in examples for name in example.columns)
    given: dict[str, Any] = {n: [example.columns.get(n) for example in examples] for n in names}
    given |= {"prompts": [], "completions": []}
    for env, episode in zip(envs, episodes, strict=True):
        # Only messages can tell the model's turns from its environment's.
        as_text = episode.prompt.plain and type(env) is Env and not episode.prompt.tools
        prompt = episode.prompt.written if as_text else list(map(dict, episode.prompt.messages))
        given["prompts"].append(prompt)
        given["completions"].append(episode.trajectory.text if as_text else list(episode.messages))
    given["completion_ids"] = [list(episode.trajectory.completion) for episode in episodes]
    return given | {"environments": list(envs), "log_metric": log_metric, "log_extra": log_extra}


def _call(function: Callable[..., Any], name: str, given: dict[str, Any]) -> Any:
    """Passes what the function takes, and says what it needs that there is not."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if missing := [p.name for p in named if p.default is p.empty and p.name not in given]:
        raise InputError(
            f"the reward {name} takes {missing[0]!r}, which is none of: {', '.join(given)}"
        )
    if all(p.kind != p.VAR_KEYWORD for p in parameters):
        given = {p.name: given[p.name] for p in named if p.name in given}
    return function(**{k: list(v) if isinstance(v, list) else v for k, v in given.items()})


def _final_text(episode: Episode) -> str:
    """A completion that the budget cut off is wrong, whatever it holds."""
    if not episode.trajectory.finished:
        return ""
    start, *_ = [
        m["content"] for m in episode.prompt.messages[-1:] if m["role"] == "assistant"
    ] or [""]
    return (start if len(episode.messages) == 1 else "") + episode.messages[-1]["content"]


def _math(examples: Sequence[Example], episodes: Sequence[Episode]) -> list[bool | None]:
    verdicts = math_verdicts(list(map(_final_text, episodes)), [e.gold for e in examples])
    for example, episode, verdict in zip(examples, episodes, verdicts, strict=True):
        episode.correct, episode.log["answer"] = verdict, example.gold
    return verdicts


class Rewards:
    """An episode's reward is the weighted sum over the functions that did not return None.

    It has none, and is left out of training, if they all did or if the maths check failed.
    """

    def __init__(self, functions: Sequence[Reward], weights: Sequence[float], *, binary: bool):
        """`binary` requires each reward to be 0 or 1, which then says what is correct."""
        self.functions: dict[str, Any] = {}
        for given in functions:
            function = (
                imported("reward", given) if isinstance(given, str) and given != MATH else given
            )
            if isinstance(function, nn.Module) or not (callable(function) or function == MATH):
                raise InputError(f"a reward must be a function, not a {type(function).__name__}")
            name = MATH if function == MATH else name_of(function)
            self.functions[
                f"{name}-{len(self.functions) + 1}" if name in self.functions else name
            ] = function
        if weights and len(weights) != len(functions):
            raise InputError(
                f"there are {len(functions)} rewards but {len(weights)} reward_weights"
            )
        for weight in weights:
            check_number("each of reward_weights", weight)
        self.weights = dict(zip(self.functions, weights or [1.0] * len(functions), strict=True))
        self.checks_math, self.binary = MATH in self.functions.values(), binary

    def score(self, examples: Sequence[Example], envs: Sequence[Env], trainer_state: Any) -> None:
        """Fills in each episode's rewards. Async functions run at the same time."""
        if not envs:
            return
        episodes = [env.episode for env in envs]
        given = _arguments(examples, envs) | {"trainer_state": trainer_state}
        with user_code("a reward"):
            columns = results(
                [
                    _math(examples, episodes) if function == MATH else _call(function, name, given)
                    for name, function in self.functions.items()
                ]
            )
        for name, column in zip(self.functions, columns, strict=True):
            values = checked_numbers(column, len(envs), f"the reward {name}", allow_none=True)
            for episode, value in zip(episodes, values, strict=True):
                if value is not None:
                    episode.rewards[name] = value
        for episode in episodes:
            self._total(episode)

    def _total(self, episode: Episode) -> None:
        if not episode.rewards or (self.checks_math and episode.correct is None):
            return
        episode.reward = sum(self.weights[name] * value for name, value in episode.rewards.items())
        if self.binary:
            if episode.reward not in (0, 1):
                raise InputError(
                    f"the reward {' + '.join(self.functions)} gave {episode.reward!r}, "
                    "but T2T shaping and pass@k need 0 or 1"
                )
            episode.correct = episode.reward == 1
        if self.binary or self.checks_math:
            episode.metrics["accuracy"] = float(bool(episode.correct))
            episode.log["correct"] = episode.correct
