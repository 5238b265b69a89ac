"""Short TRL runs on a tiny model, stock and patched."""

import pytest
import torch
import trl
from datasets import Dataset

import rlkern
from tests import tiny

# The longest rows cross the windows of tests/todays_models.py.
PROMPTS = ["a b", "sun rain 3 a b 1 2", "b", "1 2 3 4"]
ANSWERS = [" 3 a", " b b b 4 5 a sun", " sun", " rain 5 5"]
DATA = {
    "GRPO": {"prompt": PROMPTS},
    "RLOO": {"prompt": PROMPTS},
    "DPO": {"prompt": PROMPTS, "chosen": ANSWERS, "rejected": ANSWERS[::-1]},
    "KTO": {"prompt": PROMPTS, "completion": ANSWERS, "label": [True, False] * 2},
    "SFT": {"prompt": PROMPTS, "completion": ANSWERS},
}


def words(completions, **_):
    return [float(len(text.split()) + ("3" in text)) for text in completions]


def half_dead(prompts, completions, **_):
    """The groups of two of the prompts have no advantages."""
    return [
        value * ("3" in prompt) for prompt, value in zip(prompts, words(completions), strict=True)
    ]


def has_three(completions, **_):
    return [None if text.startswith("sun") else float("3" in text) for text in completions]


def trainer(kind, model, folder, reward=words, extra=None, **options):
    """`extra` goes to the trainer, and `options` to its config."""
    settings = {
        "max_steps": 2,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 4,
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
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
    data = Dataset.from_dict(DATA[kind])
    arguments = {"train_dataset": data, "processing_class": tiny.tokenizer()}
    arguments |= {"reward_funcs": reward} if online else {}
    arguments |= {"eval_dataset": data} if "eval_strategy" in options else {}
    config = getattr(trl, f"{kind}Config")(str(folder), **settings | options)
    return getattr(trl, f"{kind}Trainer")(model=model, args=config, **arguments | (extra or {}))


def history(subject):
    timed = ("time", "_per_second")
    return [
        {name: value for name, value in row.items() if not any(word in name for word in timed)}
        for row in subject.state.log_history
        if "loss" in row or "eval_loss" in row
    ]


def logs(subject):
    # Off the reference from the first step, or rounding would decide its tied accuracies.
    subject.model.get_input_embeddings().weight.data.add_(0.01)
    for name, weight in subject.model.named_parameters():
        if "lora_B.default" in name:
            weight.data.add_(torch.arange(weight.numel()).sin().view_as(weight), alpha=0.05)
    if choose := getattr(subject, "get_high_entropy_mask", None):
        # A group's first tokens have one entropy. Rounding must not split them at the quantile.
        subject.get_high_entropy_mask = lambda x, *rest: choose(x.round(decimals=3), *rest)
    subject.train()
    return history(subject)


def assert_same_logs(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5, nan_ok=True), (ours, theirs)
    assert len(expected) >= 2 and any(row.get("grad_norm") for row in expected)


def assert_same_training(make, **options):
    """Trains stock and patched. Returns the patch, and the rows of each pass of the policy."""
    torch.manual_seed(0)
    expected = logs(make())
    torch.manual_seed(0)
    handle = rlkern.patch(patched := make(), **{"sample": False} | options)
    passes = []

    def record(module, args, output):
        if torch.is_grad_enabled():
            passes.append(tuple(args[0].shape))

    patched.model.get_input_embeddings().register_forward_hook(record)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("trl.trainer.utils._ChunkedLogProbFunction", None)  # must not run
        assert_same_logs(logs(patched), expected)
    return handle, passes
