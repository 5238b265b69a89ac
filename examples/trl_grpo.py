"""TRL's GRPOTrainer with rlkern's patch and T2T shaping: `python trl_grpo.py [MODEL]`."""

import sys
import tempfile

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import rlkern
from rlkern.integrations.trl_rewards import math_reward

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
rows = [
    {"prompt": [{"role": "user", "content": f"What is {n} + 1?"}], "answer": n + 1}
    for n in range(4)
]
with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder, max_steps=2, max_completion_length=16, bf16=False, logging_steps=1, report_to="none"
    )
    trainer = GRPOTrainer(name, math_reward, config, Dataset.from_list(rows))
    rlkern.patch(trainer, t2t=True)
    trainer.train()
