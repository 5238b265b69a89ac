"""OpenRLHF's action log-probs, without the logits: `python openrlhf_actor.py [MODEL]`."""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import rlkern


def action_log_probs(
    model: Any,
    sequences: torch.Tensor,
    action_mask: torch.Tensor,
    attention_mask: torch.Tensor,
    temperature: float,
) -> torch.Tensor:
    """`action_mask` covers the last positions of `sequences`."""
    actions = action_mask.shape[1]
    mask = torch.nn.functional.pad(action_mask, (sequences.shape[1] - actions, 0))
    scores = rlkern.model_logprobs(
        model, sequences, attention_mask=attention_mask, mask=mask, temperature=temperature
    )
    return scores.logprobs[:, -actions:]


name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
actor = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
ids = torch.randint(3, 16, (2, 8))
logprobs = action_log_probs(actor, ids, torch.ones(2, 3), torch.ones_like(ids), 0.8)
print(f"loss {-logprobs.mean().item():.4f}")
