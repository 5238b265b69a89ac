"""Rewards, T2T advantages and the fused head, through verl's own functions.

A real run selects the same three with the overrides in docs/integrations.md.
"""

from importlib import import_module

import numpy as np
import torch
from omegaconf import OmegaConf
from verl import DataProto
from verl.trainer.ppo.ray_trainer import compute_advantage
from verl.utils.experimental import torch_functional

from rlkern.integrations.verl import compute_score

import_module("rlkern.integrations.verl_head")  # what `external_lib` does

mask = (torch.arange(8) < torch.tensor([[3], [6], [4]])).float()
rewards = torch.zeros(3, 8)
rewards[:, 0] = torch.tensor(
    [compute_score("math", text, "3") for text in ("3", "So it is 3.", "4")]
)
data = DataProto.from_dict(
    {"token_level_rewards": rewards, "response_mask": mask}, {"uid": np.array(["a"] * 3)}
)
advantages = compute_advantage(
    data, "t2t", config=OmegaConf.create({"t2t": {"max_length": 8}})
).batch["advantages"]

hidden, weight = torch.randn(3, 8, 16, requires_grad=True), torch.randn(100, 16)
logprobs, _ = torch_functional.FusedLinearForPPO().forward(
    hidden, weight, torch.randint(100, (3, 8))
)
loss = -(advantages * logprobs).sum() / mask.sum()
loss.backward()
print(f"advantages {advantages[:, 0].tolist()}, loss {loss.item():.4f}")
