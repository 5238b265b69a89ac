"""`model_logprobs` under FSDP2: `torchrun --nproc-per-node 2 fsdp2.py [MODEL]`."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import rlkern

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
mesh = dist.device_mesh.init_device_mesh(device.type, (int(os.environ["WORLD_SIZE"]),))
name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
for module in (*model.base_model.layers, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

ids = torch.randint(3, 16, (2, 8), generator=torch.Generator().manual_seed(dist.get_rank())).to(
    device
)
for _ in range(2):
    loss = -rlkern.model_logprobs(model, ids).logprobs.mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"rank {dist.get_rank()}: loss {loss.item():.4f}")
dist.destroy_process_group()
