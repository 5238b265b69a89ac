"""GRPO steps in a plain loop on any transformers causal LM: `python plain_loop.py [MODEL]`."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlkern

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

# One group of four completions, of which the first is right.
batch = tokenizer(
    [f"What is 1 + 2? It is {n}" for n in (3, 4, 5, "a b")], padding=True, return_tensors="pt"
)
completion = torch.zeros_like(batch["attention_mask"])
completion[:, -1] = 1
advantages = rlkern.group_advantages([1.0, 0.0, 0.0, 0.0], [0, 0, 0, 0])

for _ in range(3):
    scores = rlkern.model_logprobs(
        model, batch["input_ids"], attention_mask=batch["attention_mask"], mask=completion
    )
    loss = -(advantages[:, None] * scores.logprobs).sum() / completion.sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.4f}")
