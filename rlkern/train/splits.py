"""Reads a run's data, and keeps its held-out questions out of every stage."""

from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from rlkern.messages import Message
from rlkern.options import InputError
from rlkern.train import migration
from rlkern.train.algorithm import Algorithm
from rlkern.train.data import hold_out
from rlkern.train.examples import Example

if TYPE_CHECKING:
    from rlkern.train.trainer import Trainer

_QUESTION = attrgetter("question")


def _later_turns(example: Example) -> list[Message]:
    return [message for reply in example.replies for message in reply]


def split(
    trainer: "Trainer", stages: Sequence[Algorithm], evaluator: Algorithm
) -> tuple[dict[Algorithm, list[Example]], list[Example]]:
    """The examples of each algorithm that has data of its own, and those to evaluate on."""
    config, say = evaluator.config, trainer.screen.say
    if config.data is None:
        raise InputError(f"{evaluator.name} needs data: a file, a folder, a hub name or rows")
    examples = {evaluator: evaluator.read_all(config.data, "train")}
    given = None if config.eval_data is None else evaluator.read_all(config.eval_data, "held_out")
    for stage in stages:
        if stage is not evaluator and "eval_data" in stage.settings:
            raise InputError(
                f"only the last stage is evaluated, so {stage.name} takes no eval_data"
            )
        if stage is not evaluator and "data" in stage.settings:
            examples[stage] = stage.read_all(stage.config.data, f"{stage.name}_train")

    if trainer.folder.first_format == 2:
        held = migration.held_out(evaluator, given or examples[evaluator])
    else:
        _, held = hold_out(examples[evaluator], given, config.eval_size, _QUESTION)
    if given and len(held) < len(given):
        say(f"Evaluating on {len(held)} of the {len(given)} held-out rows (--eval-size).")
    trainer.held_out += given or held
    for stage, read in examples.items():
        examples[stage], _ = hold_out(read, trainer.held_out, 0, _QUESTION, _later_turns)
        if count := len(read) - len(examples[stage]):
            say(f"{count} of {len(read)} rows are held out of {stage.name}.")
    return examples, held
