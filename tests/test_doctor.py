"""`rlkern doctor` tries each dtype on each back end."""

import pytest
import torch

from rlkern.cli import doctor
from rlkern.kernels.head import matmuls


def report(capsys, monkeypatch):
    monkeypatch.setattr("rlkern.kernels.backends.NAMES", ("torch", "cpu"))
    with pytest.raises(SystemExit) as stopped:
        doctor.main(doctor.Config())
    return stopped.value.code, capsys.readouterr().out.splitlines()[1:]


def test_a_sound_machine_passes_in_every_dtype(capsys, monkeypatch):
    code, lines = report(capsys, monkeypatch)
    assert (code, [line.split()[1] for line in lines]) == (0, ["live", "live"])
    assert all(f" {name} error" in lines[1] for name in ("float32", "bfloat16", "float16"))


def test_one_dtype_that_raises_and_one_that_is_wrong_are_both_named(capsys, monkeypatch):
    def project(hidden, weight, bias, out, stock=matmuls.project):
        if weight.dtype == torch.bfloat16:
            raise RuntimeError("needs compute capability 8.0")
        stock(hidden * (1.1 if weight.dtype == torch.float16 else 1), weight, bias, out)

    monkeypatch.setattr(matmuls, "project", project)
    code, lines = report(capsys, monkeypatch)
    single, brain, half = lines[0].split(", ")
    assert (code, lines[0].split()[1]) == (1, "WRONG")
    assert brain == "bfloat16 FAILS (RuntimeError: needs compute capability 8.0)"
    assert half.endswith("IS TOO LARGE") and not single.endswith("IS TOO LARGE")
