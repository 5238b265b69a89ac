"""Each provider of `rlkern bench` computes the loss that its float64 formula does."""

import pytest
import torch

from rlkern.cli.bench.cases import LOSSES, Case
from rlkern.cli.bench.measure import run_case


@pytest.mark.parametrize("loss", LOSSES)
def test_providers_agree(loss, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # for Liger's modules
    monkeypatch.setattr("rlkern.cli.bench.measure.peak_bytes", lambda *_: 0)
    names = ["rlkern", "eager", "trl", *["liger"] * (loss != "sft")]
    case = Case(16, 8, 50, loss, "float32", masked=0.25)
    for name, result in run_case(case, torch.device("cpu"), names, 1).items():
        assert result.get("grad_error", 1) < 1e-4, (name, result)
