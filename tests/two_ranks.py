"""One step's gradients over the processes that torchrun started, saved for test_training.py."""

import sys

import torch

from rlkern import grpo_loss
from rlkern.rollout import Trajectory
from rlkern.train.config import TrainConfig
from rlkern.train.loop import Batch, Stage, Unit, accumulate, head_input
from rlkern.train.run import Run
from tests import tiny

# One token of loss 4, and three tokens that the second process runs as three micro-batches.
SPLITS = {"uneven": [[-4.0], [1.0, -3.0, 2.0]], "one idle": [[-4.0], [0.0, 0.0, 0.0]]}


def gradients(run, parts):
    policy = tiny.policy()

    def loss(units, tokens):
        advantages = torch.tensor([unit.data for unit in units])
        return grpo_loss(*head_input(policy, units), advantages, normalizer=tokens)

    units = [
        Unit((Trajectory((3, 4), (8 + int(advantage),), True, ""),), 1, advantage, advantage != 0)
        for part in run.share(parts)
        for advantage in part
    ]
    row = accumulate(run, policy.model, Stage("test", 1, 1.0, iter([]), loss), Batch(units))
    return row["loss"], [parameter.grad for parameter in policy.model.parameters()]


def results(micro_batch_tokens):
    run = Run("test", TrainConfig(micro_batch_tokens=micro_batch_tokens))
    return run, {name: gradients(run, parts) for name, parts in SPLITS.items()}


if __name__ == "__main__":
    own, found = results(1)
    torch.save(found, f"{sys.argv[1]}/rank{own.accelerator.process_index}.pt")
    own.accelerator.end_training()
