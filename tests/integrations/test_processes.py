"""The distributed layouts and the examples, each in processes of its own."""

import runpy
import sys

import pytest

from tests import tiny
from tests.ranks import ROOT, on_two_ranks


def test_distributed_layouts_match_one_process():
    assert on_two_ranks("-m", "tests.integrations.layouts").count("passed: ") == 12


@pytest.mark.parametrize(
    "path",
    sorted(p for p in ROOT.glob("examples/*.py") if p.stem not in ("calculator", "verl_step")),
    ids=lambda path: path.name,
)
def test_examples_run(path, tmp_path, monkeypatch, capsys):
    """tests/verl runs verl's example, and tests/trainer the calculator."""
    model = tiny.saved(tmp_path)
    if path.name == "fsdp2.py":
        assert on_two_ranks(path, model).count("loss") == 4
    else:
        monkeypatch.setattr(sys, "argv", [str(path), model])
        runpy.run_path(str(path))
        assert "loss" in capsys.readouterr().out
