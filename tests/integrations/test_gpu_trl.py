"""`rlkern.patch` on a GPU: nothing falls back, and the logs are stock TRL's."""

from functools import partial

import pytest
import torch

import rlkern
from tests import tiny
from tests.integrations import test_trl_distillation
from tests.integrations.trl_runs import assert_same_logs, assert_same_training, logs, trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("model"), tiny.model("qwen3"))


@pytest.mark.parametrize("kind", ["GRPO", "DPO", "SFT"])
def test_fp32_logs_match(model, tmp_path, kind):
    options = {"use_cpu": False, "gradient_checkpointing": True}
    handle, _ = assert_same_training(partial(trainer, kind, model, tmp_path, **options))
    assert handle.off["packing"] is None, str(handle)


@pytest.mark.parametrize(("kind", "compile"), [("GRPO", False), ("DPO", True)])
def test_every_speed_up_is_on_in_bf16(model, tmp_path, kind, compile):
    options = {"use_cpu": False, "bf16": True, "gradient_checkpointing": True}
    subject = trainer(kind, model, tmp_path, **options, beta=0.1 * (kind == "DPO"))
    handle = rlkern.patch(subject, compile=compile)
    assert all(0 < row["grad_norm"] < float("inf") for row in logs(subject))
    assert not any(handle.off.values()), str(handle)


def test_distillation_logs_match(tmp_path):
    make = partial(test_trl_distillation.trainer, tmp_path, use_cpu=False, beta=0.3)
    torch.manual_seed(0)
    expected = logs(make())
    torch.manual_seed(0)
    handle = rlkern.patch(patched := make(), sample=False)
    assert_same_logs(logs(patched), expected)
    assert handle.off["packing"] is None, str(handle)
