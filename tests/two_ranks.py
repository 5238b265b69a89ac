"""What test_ranks.py runs on the ranks that torchrun starts, and again in one process."""

import json
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import torch

import rlkern
from rlkern.cli import main
from rlkern.models.policy import Policy
from rlkern.models.tuning import Tuning
from rlkern.models.weights import whole
from rlkern.options import RunError
from rlkern.rollout.trajectory import Trajectory
from rlkern.train.batches import Sample, head_input
from rlkern.train.ranks import Ranks
from rlkern.train.update import accumulate
from tests import tiny

# One token of loss 4, and three tokens that the second rank runs as three micro-batches.
SPLITS = {"uneven": [[-4.0], [1.0, -3.0, 2.0]], "one idle": [[-4.0], [0.0, 0.0, 0.0]]}
FAIL_AT = []


@dataclass(frozen=True)
class Token(Sample):
    advantage: float


def gradients(parts, budget, fsdp):
    ranks, policy = Ranks(), Policy(tiny.model(), tiny.tokenizer(), None, Tuning(fsdp=fsdp))

    def loss(samples, tokens):
        advantages = torch.tensor([sample.advantage for sample in samples])
        return rlkern.grpo_loss(*head_input(policy, samples), advantages, normalizer=tokens)

    samples = [
        Token((Trajectory((3, 4)).wrote((8 + int(value),), "", "eos"),), 1, value, live=value != 0)
        for part in ranks.share(parts)
        for value in part
    ]
    metrics = accumulate(ranks, policy, loss, samples, budget)
    return metrics["loss"], [whole(p.grad) for p in policy.model.parameters()]


def step_results(micro_batch_tokens, fsdp=False):
    return {name: gradients(parts, micro_batch_tokens, fsdp) for name, parts in SPLITS.items()}


def reward(completions, **_):
    """Fails at the call that FAIL_AT counts down to: on the last rank, or by SIGTERM on both."""
    failure = FAIL_AT and FAIL_AT.pop()
    if failure == "outage" and torch.distributed.get_rank() == 1:
        raise RunError("the judge is down")
    if failure == "signal":
        time.sleep(0.2 * torch.distributed.get_rank())  # the first is waiting by then
        signal.raise_signal(signal.SIGTERM)
        time.sleep(600)
    return [text.count("sun") + len(text) / 50 for text in completions]


def from_python():
    """A loaded model, trained in place by two algorithms."""
    model, rows = tiny.model(), [{"prompt": "a " * i + "b", "completion": "sun"} for i in range(6)]
    trainer = rlkern.Trainer(model, tiny.tokenizer(), learning_rate=1e-3, prompts_per_step=3)
    grpo = rlkern.GRPO(rows, reward, max_steps=2, max_new_tokens=4, group_size=3, resample_rounds=1)
    trainer.fit(rlkern.SFT(rows, max_steps=1), grpo)
    return trainer.folder.path, model.state_dict()


if __name__ == "__main__":
    from contextlib import chdir

    from tests import two_ranks  # the module that --reward names

    folder, commands = sys.argv[1], json.loads(sys.argv[2])
    found = [step_results(1, fsdp) for fsdp in (False, True)]
    torch.save(found, f"{folder}/rank{torch.distributed.get_rank()}.pt")
    with chdir(folder):
        torch.save(from_python()[1], f"python{torch.distributed.get_rank()}.pt")
    for failure, command in commands:
        two_ranks.FAIL_AT[:] = [failure, None, None, None] if failure else []
        with suppress(*[SystemExit] * bool(failure)):
            main(command)
            assert not failure
    backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
    print(f"time-out: {backend.options._timeout}")
