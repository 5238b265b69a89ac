"""Under torchrun: T2T's rewards are saved, and DDP and FSDP2 runs are compared with stock TRL's."""

import json
import sys
from functools import partial
from pathlib import Path

import peft
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import PartialState
from torch.distributed.fsdp import FSDPModule

import rlkern
from tests.integrations.trl_runs import assert_same_training, half_dead, has_three, trainer

SHARDED = []


def save_shaped_rewards(model, folder):
    # One group of eight spans both ranks.
    grpo = trainer("GRPO", model, folder, has_three, num_generations=8, max_steps=3)
    assert rlkern.patch(grpo, t2t={"alpha": 0.3}).off["sampler"] is None
    shaped, rows = grpo._calculate_rewards, []

    def record(inputs, prompts, completions, ids):
        rewards = shaped(inputs, prompts, completions, ids)
        rows.append({"raw": has_three(completions), "ids": ids, "shaped": rewards[:, 0].tolist()})
        return rewards

    grpo._calculate_rewards = record
    grpo.train()
    Path(folder, f"rank{grpo.accelerator.process_index}.json").write_text(json.dumps(rows))


def sharded(kind, model, folder, lora=False, **options):
    """accelerate chooses FSDP only on a GPU, so its state is set here. The rest is its own code."""
    PartialState().distributed_type = DistributedType.MULTI_CPU
    extra = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")} if lora else {}
    subject = trainer(kind, model, folder, extra=extra, **options)
    state = subject.accelerator.state
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    subject.is_fsdp_enabled = True
    SHARDED.append(subject.model)
    return subject


def main(model, folder):
    save_shaped_rewards(model, folder)
    accumulating = {"beta": 0, "gradient_accumulation_steps": 2, "reward": half_dead}
    handle, passes = assert_same_training(partial(trainer, "GRPO", model, folder, **accumulating))
    assert [name for name, reason in handle.off.items() if reason] == ["sampler"]
    runs = [
        partial(trainer, "DPO", model, folder, per_device_train_batch_size=2),
        partial(sharded, "GRPO", model, folder, **accumulating),
        partial(sharded, "DPO", model, folder, lora=True, gradient_checkpointing=True),
    ]
    for make in runs:
        handle, passes = assert_same_training(make)
        assert handle.off["packing"] is None and {rows for rows, _ in passes} == {1}
    assert len(SHARDED) == 4 and all(isinstance(x, FSDPModule) for x in SHARDED)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
