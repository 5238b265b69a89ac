"""A patched DistillationTrainer against a stock one."""

from functools import partial

import pytest
import torch
import trl
from datasets import Dataset
from trl.trainer import distillation_trainer

import rlkern
from rlkern import tuner
from tests import tiny
from tests.integrations.trl_runs import PROMPTS, assert_same_logs, logs


def trainer(folder, **options):
    teacher = tiny.model()
    teacher.get_input_embeddings().weight.data.mul_(5)
    settings = {"max_steps": 2, "learning_rate": 1e-3, "per_device_train_batch_size": 4}
    settings |= {"max_completion_length": 8, "temperature": 0.8, "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    return trl.DistillationTrainer(
        model=tiny.model(),
        teacher_model=teacher,
        args=trl.DistillationConfig(str(folder), disable_tqdm=True, **settings | options),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS * 2}),
        processing_class=tiny.tokenizer(),
    )


@pytest.mark.parametrize(
    ("pack", "options"),
    [(True, {"beta": 0.3, "gradient_accumulation_steps": 2}), (False, {"beta": 1.0})],
)
def test_it_logs_what_trl_logs(tmp_path, monkeypatch, pack, options):
    make, stock = (
        partial(trainer, tmp_path, **options),
        distillation_trainer._chunked_divergence_loss,
    )
    torch.manual_seed(0)
    expected = logs(make())
    torch.manual_seed(0)
    handle, rows = rlkern.patch(patched := make(), pack=pack, sample=False), []

    def record(module, args, output):
        rows.append(len(args[0]))

    next(iter(patched.teacher_models.values())).get_input_embeddings().register_forward_hook(record)
    monkeypatch.setattr(distillation_trainer, "ChunkedDivergenceFunction", None)  # must not run
    assert_same_logs(logs(patched), expected)
    assert (rows[-1], handle.off["packing"]) == ((1, None) if pack else (4, "pack=False"))
    assert distillation_trainer._chunked_divergence_loss is stock


def test_it_samples_with_the_engine_and_tunes(tmp_path, monkeypatch):
    shapes = []
    monkeypatch.setattr(tuner, "start", lambda _, shape, enabled: shapes.append((shape, enabled)))
    handle = rlkern.patch(patched := trainer(tmp_path))
    monkeypatch.setattr(type(patched.model), "_sample", None)  # `generate` must not run
    assert all(row["loss"] > 0 for row in logs(patched))
    assert handle.off == {"fused head": None, "packing": None, "sampler": None}
    assert shapes == [(tuner.shape_of(patched.model.lm_head, torch.float32, None), True)]
