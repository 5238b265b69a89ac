"""Options, config files and `--resume`, on a recipe that has one field of each kind."""

import json
import re
import subprocess
import sys
import tomllib
from dataclasses import asdict, dataclass
from importlib.metadata import packages_distributions
from typing import ClassVar

import pytest
import yaml

from rlkern import cli
from rlkern.cli.train import settings
from rlkern.options import InputError, RunError, option
from rlkern.recipes import RECIPES
from tests.ranks import ROOT


@dataclass(frozen=True)
class Config:
    data: str | None = option(None, "a file")
    output_dir: str | None = option(None, "a folder")
    instruction: str = option("Go.", "100% text")
    max_steps: int | None = option(None, "steps")
    learning_rate: float = option(0.5, "a rate")
    shuffle: bool = option(True, "a switch")
    reward: tuple[str, ...] = option((), "one that repeats")
    template: dict | None = option(None, "an object")

    EXAMPLE: ClassVar = {"max_steps": 24}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse(*argv):
    return settings("t2t-grpo", Config, argv)


def from_file(text, *argv):
    with open("c.yaml", "wb") as file:
        file.write(text.encode())
    return parse("--config=c.yaml", *argv)[0]


def test_options_override_the_file_which_overrides_the_example():
    text = "\ufeff# A note\r\nlearning-rate: 1e-5\r\nshuffle: no\r\n"
    assert from_file(text) == Config(max_steps=24, learning_rate=1e-5, shuffle=False)
    assert from_file(text, "--shuffle", "--data=d") == Config(data="d", learning_rate=1e-5)
    assert from_file("data: d", "--no-shuffle") == Config(data="d", shuffle=False)
    assert from_file("data: null\nmax_steps:") == Config()


@pytest.mark.parametrize("text", ["no", "007", "1.50", "2024-02-01", "1:30", "=", "\\boxed{}"])
def test_text_stays_text(text):
    assert from_file(f"instruction: {text}").instruction == text


@pytest.mark.parametrize("text", ["null", "", "a: b\n#### é"])
def test_a_saved_config_reads_back(text):
    config = Config(instruction=text, learning_rate=1e-6, shuffle=False)
    assert from_file(yaml.safe_dump(asdict(config))) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: d\nmax_step: 1", "line 2: 'max_step' is not a setting; did you mean max_steps?"),
        ("max_steps: 1\nmax-steps: 2", "line 2: max_steps is set twice"),
        ("max_steps: 1.5", "max_steps must be a whole number, not '1.5'"),
        ("max_steps: true", "max_steps must be a whole number"),
        ("learning_rate: 0,5", "learning_rate must be a number"),
        ("learning_rate:", "learning_rate must be a number, but has no value"),
        ("shuffle: 2", "shuffle must be true or false"),
        ("instruction: [a]", "instruction must be text, in quotes .* not a sequence"),
        ("data: !!python/name:os.getcwd ''", "data must be .* not the tag"),
        ("data: !!python/object/apply:os.getcwd []", "data must be text"),
        ("[a]: 1", "a key must be the name"),
        ("- max_steps", "must hold lines like"),
        ("", "must hold lines like"),
        ("data: 'd", "c.yaml is not valid YAML"),
        ("data: " + "[" * 2000, "c.yaml is not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        from_file(text)


def test_options_that_repeat_and_objects():
    expected = {"reward": ["a:f", "b:g", "c"], "template": {"enable_thinking": False}}
    given = parse("--reward=a:f", "--reward", "b:g", "c", '--template={"enable_thinking": false}')
    assert expected.items() <= asdict(given[0]).items()
    config = from_file("reward: [a:f, 007]\ntemplate: {enable_thinking: false}")
    assert (config.reward, config.template) == (("a:f", "007"), expected["template"])
    assert from_file("reward: a:f").reward == ("a:f",) and from_file("reward:").reward == ()
    with pytest.raises(InputError, match="template must be a mapping"):
        from_file("template: {a: !!python/name:os.getcwd ''}")


def test_a_misspelt_option_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse("--max_steps=3")
    assert "--max_steps is not an option; did you mean --max-steps?" in capsys.readouterr().err


def save(folder, recipe="t2t-grpo", **config):
    folder.mkdir()
    record = {"format": 2, "recipe": recipe, "config": config}
    (folder / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize("argv", [["--resume", "run"], ["--resume", "--output-dir=run"]])
def test_resume_takes_the_saved_settings(tmp_path, argv):
    save(tmp_path / "run", **asdict(Config(output_dir="before-a-move", instruction="Saved.")))
    expected = Config(output_dir="run", instruction="Saved.", learning_rate=2, reward=[])
    assert parse(*argv, "--learning-rate=2") == (expected, True)


def test_a_job_can_give_the_bare_flag_on_its_first_try():
    assert parse("--resume", "--output-dir=new") == (Config(output_dir="new", max_steps=24), True)
    assert parse("--output-dir=new")[1] is False


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--resume"], "needs a folder"),
        (["--resume", "typo"], "no run has started in typo"),
        (["--resume", "other", "--output-dir=new"], "different folders"),
        (["--resume", "other"], "a run of hybrid-dpo, not of t2t-grpo"),
        (["--resume", "newer"], "another version of rlkern, which had colour"),
        (["--config", "none.yaml"], "--config none.yaml: No such file"),
        (["--data", ""], "--data is empty"),
    ],
)
def test_refusals(tmp_path, argv, message):
    save(tmp_path / "other", "hybrid-dpo")
    save(tmp_path / "newer", colour=1)
    with pytest.raises(InputError, match=message):
        parse(*argv)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RunError("the judge is down"), "rlkern: stopped, because the judge is down"),
        (ModuleNotFoundError("No faiss", name="faiss"), "run: pip install '.[dense]'"),
        (ModuleNotFoundError("No pyarrow", name="pyarrow.parquet"), "run: pip install '.[train]'"),
    ],
)
def test_failures_end_in_one_line(monkeypatch, error, message):
    def fail(argv):
        raise error

    monkeypatch.setattr("rlkern.cli.train.main", fail)
    with pytest.raises(SystemExit, match=re.escape(message)):
        cli.main(["train"])


def test_every_optional_library_has_an_install_hint():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    declared = {(re.match(r"[\w-]+", line)[0], e) for e in ("train", "dense") for line in extras[e]}
    packages = packages_distributions()
    hinted = {
        (packages[name][0].lower().replace("_", "-"), extra) for name, extra in cli.EXTRAS.items()
    }
    assert hinted == declared - {("rlkern", "dense")}


@pytest.mark.parametrize("command", ["", "train", *(f"train {name}" for name in RECIPES)])
def test_help_loads_no_torch(command):
    slow = dict.fromkeys(["torch", "transformers", "datasets"])
    argv = [*command.split(), "--help"]
    code = f"import sys; sys.modules |= {slow}; import rlkern.cli; rlkern.cli.main({argv})"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout[:13]) == (0, "usage: rlkern")
