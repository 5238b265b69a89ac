"""The base of every recipe. It loads no torch, so that `--help` is quick."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from rlkern.train.config import RunConfig

if TYPE_CHECKING:
    from rlkern.train.trainer import Trainer


@dataclass(frozen=True)
class Recipe(RunConfig):
    """A training script for `rlkern train module:Recipe`, whose fields are its options.

    A field that has the name of an algorithm's setting is that setting's default in every stage.
    """

    EXAMPLE: ClassVar[dict[str, Any] | None] = None  # the settings without --data, if it can run so

    def train(self, trainer: "Trainer") -> dict[str, Any]:
        """Returns what `trainer.fit` does."""
        raise NotImplementedError
