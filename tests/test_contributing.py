"""The reward and the recipe in CONTRIBUTING.md train a model, when added as the page says."""

import json
import re
import sys
from types import ModuleType

import pytest

from rlkern.cli import main
from tests import tiny
from tests.ranks import ROOT

REWARD, RECIPE = re.findall(
    r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL
)


@pytest.fixture
def train(tmp_path, monkeypatch):
    def run(module, code, *argv):
        monkeypatch.setitem(sys.modules, module, ModuleType(module))
        exec(code, vars(sys.modules[module]))
        model, folder = tiny.saved(tmp_path / "tiny"), tmp_path / "run"
        main(["train", *argv, f"--model={model}", f"--output-dir={folder}", "--max-new-tokens=8"])
        return folder

    return run


def test_the_reward(train, tmp_path):
    rows = [{"question": word, "answer": 3} for word in ("a", "b", "sun")]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    folder = train(
        "mine", REWARD, "grpo", f"--data={data}", "--reward=mine:brevity", "--max-steps=4"
    )
    samples = tiny.read_lines(folder / "samples.jsonl")
    expected = [("3" in row["completion"]) / (1 + len(row["completion"])) for row in samples]
    assert any(expected) and [row["reward"] for row in samples] == pytest.approx(expected)


def test_the_recipe(train):
    options = ["--words=1", "--learning-rate=0.01"]
    folder = train("word_count", RECIPE, "word_count:WordCount", *options)
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["after"]["reward"] > summary["before"]["reward"]
