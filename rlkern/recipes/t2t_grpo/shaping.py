"""T2T's length term, as a shaping function for `GRPO`."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlkern.algorithms.grpo import Outcome
from rlkern.objectives.settings import Shaping
from rlkern.ops import t2t_advantages


@dataclass(frozen=True)
class LengthShaping(Shaping):
    """Adds to each reward what T2T adds to a 0 or a 1."""

    def __call__(self, outcomes: Sequence[Outcome]) -> list[float]:
        groups, _, correct, lengths, finished = map(list, zip(*outcomes, strict=True))
        shaped = t2t_advantages(correct, lengths, groups, finished=finished, **vars(self)).rewards
        return [
            outcome.reward - bool(outcome.correct and outcome.finished) + reward
            for outcome, reward in zip(outcomes, shaped.tolist(), strict=True)
        ]
