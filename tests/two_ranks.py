"""What test_ranks.py runs on the processes that torchrun starts, and again on one process."""

import json
import sys
from contextlib import suppress
from unittest.mock import patch

import torch

from rlkern import grpo_loss
from rlkern.cli import main
from rlkern.models.policy import Policy, whole
from rlkern.models.tuning import Tuning
from rlkern.options import RunError
from rlkern.rollout.trajectory import Trajectory
from rlkern.train.batches import Unit, head_input
from rlkern.train.config import TrainConfig
from rlkern.train.run import Run
from rlkern.train.update import accumulate
from tests import tiny

# One token of loss 4, and three tokens that the second process runs as three micro-batches.
SPLITS = {"uneven": [[-4.0], [1.0, -3.0, 2.0]], "one idle": [[-4.0], [0.0, 0.0, 0.0]]}
FAIL_AT = []


def gradients(run, parts, fsdp):
    policy = run.use(Policy(tiny.model(), tiny.tokenizer(), None, Tuning(fsdp=fsdp)))

    def loss(units, tokens):
        advantages = torch.tensor([unit.data for unit in units])
        return grpo_loss(*head_input(policy, units), advantages, normalizer=tokens)

    units = [
        Unit((Trajectory((3, 4)).wrote((8 + int(own),), "", "eos"),), 1, own, own != 0)
        for part in run.share(parts)
        for own in part
    ]
    return accumulate(run, loss, units)["loss"], [whole(p.grad) for p in policy.model.parameters()]


def step_results(micro_batch_tokens, fsdp=False):
    run = Run("test", TrainConfig(micro_batch_tokens=micro_batch_tokens))
    return {name: gradients(run, parts, fsdp) for name, parts in SPLITS.items()}


def reward(completions, **_):
    """Fails on the last process alone, at the call that FAIL_AT counts down to."""
    if FAIL_AT and FAIL_AT.pop() and torch.distributed.get_rank() == 1:
        raise RunError("the judge is down")
    return [own.count("sun") + len(own) / 50 for own in completions]


if __name__ == "__main__":
    from tests import two_ranks  # the module that --reward names

    folder, commands = sys.argv[1], json.loads(sys.argv[2])
    found = [step_results(1, fsdp) for fsdp in (False, True)]
    torch.save(found, f"{folder}/rank{torch.distributed.get_rank()}.pt")
    # One start serves every command.
    with patch("accelerate.state.AcceleratorState.destroy_process_group"):
        for fails, command in commands:
            two_ranks.FAIL_AT[:] = [True, False, False, False] if fails else []
            with suppress(*[SystemExit] * fails):
                main(command)
                assert not fails
    torch.distributed.destroy_process_group()
