"""Short TRL runs on a tiny model. As a script under torchrun, it saves T2T's rewards."""

import json
import sys
from pathlib import Path

import trl
from datasets import Dataset

import rlkern
from tests import tiny

PROMPTS = ["a b", "sun rain 3", "b", "1 2 3 4"]
ANSWERS = [" 3 a", " b b b 4", " sun", " rain 5 5"]
DATA = {
    "GRPO": {"prompt": PROMPTS},
    "RLOO": {"prompt": PROMPTS},
    "DPO": {"prompt": PROMPTS, "chosen": ANSWERS, "rejected": ANSWERS[::-1]},
    "KTO": {"prompt": PROMPTS, "completion": ANSWERS, "label": [True, False] * 2},
}


def words(completions, **_):
    return [float(len(text.split()) + ("3" in text)) for text in completions]


def has_three(completions, **_):
    return [None if text.startswith("sun") else float("3" in text) for text in completions]


def trainer(kind, model, folder, reward=words, peft_config=None, **options):
    settings = {
        "max_steps": 2,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 4,
        "logging_steps": 1,
    }
    settings |= {
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    online = kind in ("GRPO", "RLOO")
    if online:
        settings |= {
            "num_generations": 4,
            "max_completion_length": 8,
            "temperature": 0.8,
            "beta": 0.1,
        }
    return getattr(trl, f"{kind}Trainer")(
        model=model,
        args=getattr(trl, f"{kind}Config")(str(folder), **settings | options),
        train_dataset=Dataset.from_dict(DATA[kind]),
        processing_class=tiny.tokenizer(),
        peft_config=peft_config,
        **{"reward_funcs": reward} if online else {},
    )


if __name__ == "__main__":
    # One group of eight spans both ranks.
    grpo = trainer("GRPO", sys.argv[1], sys.argv[2], has_three, num_generations=8, max_steps=3)
    rlkern.patch(grpo, t2t={"alpha": 0.3})
    shaped, rows = grpo._calculate_rewards, []

    def record(inputs, prompts, completions, ids):
        rewards = shaped(inputs, prompts, completions, ids)
        rows.append({"raw": has_three(completions), "ids": ids, "shaped": rewards[:, 0].tolist()})
        return rewards

    grpo._calculate_rewards = record
    grpo.train()
    Path(sys.argv[2], f"rank{grpo.accelerator.process_index}.json").write_text(json.dumps(rows))
    grpo.accelerator.end_training()
