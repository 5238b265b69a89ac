"""rlkern's rewards in TRL's signature. Data set columns arrive as keywords."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlkern import rewards
from rlkern.kernels import resolve_device
from rlkern.options import InputError, check_choice
from rlkern.recipes.hybrid_dpo.config import JudgeConfig
from rlkern.recipes.hybrid_dpo.judges import Judges
from rlkern.rewards.explanations import REWARDS


def _text(completion: Any, role: str = "assistant") -> str:
    """A plain string, or what `role` wrote in a conversation."""
    if isinstance(completion, str):
        return completion
    return "".join(turn.get("content") or "" for turn in completion if turn["role"] == role)


def _rewarded(
    score: Callable[[list[int], list[Any]], Sequence[float | None]],
    columns: Mapping[str, Any],
    *names: str,
) -> list[float | None]:
    """`score(rows, golds)` on the rows that have a gold answer. The others get None."""
    name = next((name for name in names if name in columns), None)
    if name is None:
        raise InputError(f"the data set needs a column named {' or '.join(map(repr, names))}")
    rows = [i for i, gold in enumerate(columns[name]) if gold is not None]
    scores = zip(rows, score(rows, [columns[name][i] for i in rows]), strict=True)
    given = {i: float(value) for i, value in scores if value is not None}
    return [given.get(i) for i in range(len(columns[name]))]


def math_reward(completions: Sequence[Any], **columns: Any) -> list[float | None]:
    """1 or 0, against the column `answer`, `final_answer`, `ground_truth` or `solution`.

    A check that fails is logged, and gives None.
    """

    def score(rows: list[int], golds: list[Any]) -> Sequence[float | None]:
        return rewards.math_verdicts([_text(completions[i]) for i in rows], golds)

    return _rewarded(score, columns, "answer", "final_answer", "ground_truth", "solution")


def search_reward(completions: Sequence[Any], **columns: Any) -> list[float | None]:
    """Search-R1's reward, against the column `golden_answers` or `answer`."""

    def score(rows: list[int], golds: list[Any]) -> Sequence[float]:
        return list(map(rewards.search_reward, (_text(completions[i]) for i in rows), golds))

    return _rewarded(score, columns, "golden_answers", "answer")


class HybridReward:
    """A Hybrid-DPO reward for an explanation of the column `answer`. Models load at the first call.

    `kind` is additive, multiplicative, nli, verifier or masked. `models` are `nli_model` and
    `verifier`.
    """

    def __init__(self, kind: str = "additive", *, device: Any = None, **models: Any) -> None:
        check_choice("kind", kind, REWARDS)
        self.__name__, self.reward = f"{kind}_reward", REWARDS[kind]
        self.judges = Judges(JudgeConfig(**models), resolve_device(device))

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any
    ) -> list[float | None]:
        def score(rows: list[int], golds: list[Any]) -> Sequence[float]:
            questions = [_text(prompts[i], "user") for i in rows]
            texts, answers = [_text(completions[i]) for i in rows], list(map(str, golds))
            signals = self.judges.signals(questions, answers, texts, self.reward.uses)
            return [self.reward(signal) for signal in signals]

        return _rewarded(score, columns, "answer")


class NLIReward(HybridReward):
    """P(the completion entails the column `answer`)."""

    def __init__(self, model: str = JudgeConfig.nli_model, *, device: Any = None) -> None:
        super().__init__("nli", device=device, nli_model=model)
