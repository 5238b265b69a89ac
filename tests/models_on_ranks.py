"""Run on two ranks: loaded models train, sharded or not, and end as on one rank.

python -m torch.distributed.run --nproc-per-node=2 -m tests.models_on_ranks FOLDER NAME ...
"""

import copy
import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist

from rlkern.models.policy import Policy
from rlkern.models.tuning import Tuning
from tests import tiny, todays_models
from tests.model_steps import IDS, step

CPU = torch.device("cpu")


def trained_logits(name, folder, **tuning):
    """Of the user's model and of the saved one. Both ranks train on the same row."""
    model = todays_models.build(name)
    policy = Policy.load(model, CPU, Tuning(**tuning), tokenizer=tiny.tokenizer())
    assert step(policy) > step(policy)
    if weights := policy.host_weights(dist.get_rank() == 0):
        policy.save(weights, folder)
    policy.close()
    dist.barrier()
    saved = copy.deepcopy(type(model).from_pretrained(folder))
    dist.barrier()
    return [each(input_ids=torch.tensor([IDS]), use_cache=False).logits for each in (model, saved)]


def main(folder, *names):
    dist.init_process_group("gloo")
    for name in names:
        for rank in (0, 2):
            sharded = trained_logits(
                name, Path(folder), lora_rank=rank, fsdp=True, gradient_checkpointing=True
            )
            alone = trained_logits(name, Path(folder), lora_rank=rank)
            torch.testing.assert_close(sharded, alone, rtol=1e-4, atol=1e-4)

    model = tiny.model()
    torch.manual_seed(dist.get_rank())
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2))
    policy = Policy.load(adapted, CPU, tokenizer=tiny.tokenizer())
    weights = [None, None]
    dist.all_gather_object(weights, policy.trainable())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    print("same weights")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
