"""How many steps each stage of a recipe takes."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlkern.train.trainer import Trainer


def stage_steps(trainer: "Trainer", option: str) -> int | None:
    """What the stage's own `option` says, within `max_steps`. None leaves it to the epochs."""
    own, most = trainer.defaults[option], trainer.defaults["max_steps"]
    if own is None or most is None:
        return own or most
    if own > most and trainer.folder.first_format > 2:  # format 2 did not limit a cold start
        trainer.screen.say(f"--max-steps cuts --{option.replace('_', '-')} from {own} to {most}.")
        return most
    return own
