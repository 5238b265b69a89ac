"""However a run stops, `--resume` ends with the weights and the log of an unbroken one."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from rlkern.cli import main
from rlkern.options import RunError
from rlkern.train import checkpoints
from tests import tiny
from tests.ranks import ROOT
from tests.test_training import flags
from tests.tiny import read_lines, write_rows

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU adds in no fixed order")
EVENTS = {}  # what happens at each call of the reward; call 0 is the first evaluation


def reward(completions, **_):
    EVENTS["calls"] = EVENTS.get("calls", -1) + 1
    EVENTS.get(EVENTS["calls"], lambda: None)()
    return [own.count("sun") + len(own) / 50 for own in completions]


def fail():
    raise RunError("the judge is down")


@pytest.fixture
def run(tmp_path):
    """Trains for 2 epochs of 3 steps, with a reference model."""
    data = write_rows(tmp_path / "data.jsonl", [{"question": "a " * i + "b"} for i in range(7)])
    options = {"model": tiny.saved(tmp_path / "model"), "data": data, "epochs": 2, "beta": 0.1}
    options |= {"prompts_per_step": 2, "max_new_tokens": 5, "learning_rate": 0.01}
    options |= {"schedule": "linear", "reward": f"{__name__}:reward"}

    def run(name, *more, events=None):
        EVENTS.clear()
        EVENTS.update(events or {})
        main(["train", "t2t-grpo", *flags(**options, output_dir=tmp_path / name), *more])
        return tmp_path / name

    return run


def outcome(folder):
    def untimed(rows):
        return [
            {k: v for k, v in row.items() if "time" not in k and "second" not in k} for row in rows
        ]

    summary = json.loads((folder / "summary.json").read_text())
    weights = {
        path.parent.name: {name: own.tolist() for name, own in load_file(path).items()}
        for path in folder.glob("model*/model.safetensors")
        if "." not in path.parent.name
    }
    logs = {path.name: untimed(read_lines(path)) for path in folder.glob("*.jsonl")}
    return weights, logs, untimed([summary["before"], summary["after"]]), summary["train"]


@pytest.mark.parametrize("more", [[], ["--lora-rank=2"], ["--updates-per-rollout=2"]])
def test_after_ctrl_c_an_outage_and_a_fault_in_the_reward(run, tmp_path, more):
    with pytest.raises(SystemExit, match="130"):
        run("broken", *more, events={2: lambda: signal.raise_signal(signal.SIGINT)})
    assert (tmp_path / "broken" / "model" / "model.safetensors").exists()
    with pytest.raises(SystemExit, match="stopped, because the judge is down"):
        run("broken", *more, "--resume", events={1: fail})
    with pytest.raises(ZeroDivisionError):
        run("broken", *more, "--resume", events={1: lambda: 1 / 0})
    done = 2 * 3 if "--updates-per-rollout=2" in more else 3
    assert (tmp_path / "broken" / "checkpoints" / f"0-{done}").exists()
    assert outcome(run("broken", *more, "--resume")) == outcome(run("whole", *more))


def test_after_two_presses_of_ctrl_c(run):
    with pytest.raises(SystemExit, match="130"):
        run(
            "broken",
            "--checkpoint-steps=3",
            events={5: lambda: [signal.raise_signal(signal.SIGINT) for _ in "12"]},
        )
    assert outcome(run("broken", "--resume")) == outcome(run("whole"))


def test_after_a_full_disk(run, tmp_path, monkeypatch):
    def full(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(SystemExit, match=r"could not be written.*No space left"):
        run(
            "broken",
            "--checkpoint-steps=2",
            events={3: lambda: monkeypatch.setattr(checkpoints, "save_file", full)},
        )
    monkeypatch.undo()
    saved = tmp_path / "broken" / "checkpoints"
    assert {path.name for path in saved.iterdir()} == {"before.json", "0-2"}
    assert {path.suffix for path in (saved / "0-2").iterdir()} == {".json", ".safetensors"}
    with open(tmp_path / "broken" / "metrics.jsonl", "a") as log:
        log.write('{"step": 5, "lo')
    assert outcome(run("broken", "--resume")) == outcome(run("whole"))


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(run, tmp_path, monkeypatch):
    def spoil():
        monkeypatch.setattr(torch.nn.utils, "get_total_norm", lambda _: torch.tensor(torch.nan))

    with pytest.raises(SystemExit, match="step 4 has loss"):
        run("broken", "--checkpoint-steps=2", events={4: spoil})
    monkeypatch.undo()
    assert [path.name for path in (tmp_path / "broken" / "checkpoints").glob("0-*")] == ["0-2"]
    kept = load_file(tmp_path / "broken" / "model" / "model.safetensors")
    assert all(own.isfinite().all() for own in kept.values())
    assert outcome(run("broken", "--resume")) == outcome(run("whole"))


def test_a_changed_rate_is_kept_for_the_next_resume(run, tmp_path):
    for more in ([], ["--resume", "--learning-rate=0.006"]):
        with pytest.raises(SystemExit, match="judge"):
            run("broken", *more, events={2: fail})
    EVENTS.clear()
    main(["train", "t2t-grpo", f"--resume={tmp_path / 'broken'}"])
    rates = [row["learning_rate"] for row in read_lines(tmp_path / "broken" / "metrics.jsonl")]
    assert rates == pytest.approx([0.01, 0.005, 0.004, 0.003, 0.002, 0.001])


def test_what_a_resumed_run_refuses(run, tmp_path):
    folder = tmp_path / "broken"
    with pytest.raises(SystemExit, match="judge"):
        run("broken", events={3: fail})
    with pytest.raises(SystemExit, match=r"is in use.*--resume"):
        run("broken")
    with pytest.raises(SystemExit, match=r"cannot change beta from 0\.1 to 0\.2"):
        run("broken", "--resume", "--beta=0.2")
    with FileLock(folder / "run.lock"), pytest.raises(SystemExit, match="another process"):
        run("broken", "--resume")
    rows = read_lines(tmp_path / "data.jsonl")
    write_rows(tmp_path / "data.jsonl", [{"question": "sun"}, *rows[1:]])
    with pytest.raises(SystemExit, match="train input has changed"):
        run("broken", "--resume")
    write_rows(tmp_path / "data.jsonl", rows)
    tiny.saved(tmp_path / "model", tiny.model(initializer_range=0.2))
    with pytest.raises(SystemExit, match="model input has changed"):
        run("broken", "--resume")
    tiny.saved(tmp_path / "model")
    os.truncate(folder / "checkpoints" / "0-2" / "0.safetensors", 9000)
    with pytest.raises(SystemExit, match="0-2 is damaged"):
        run("broken", "--resume")
    assert len(read_lines(folder / "metrics.jsonl")) == 2


def test_a_finished_run_is_left_alone(run, tmp_path, capsys):
    old = shutil.copytree(ROOT / "tests" / "format_1_run", tmp_path / "old")
    for folder in (run("whole"), old):
        before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
        main(
            ["train", json.loads((folder / "run.json").read_text())["recipe"], f"--resume={folder}"]
        )
        assert "is finished" in capsys.readouterr().out
        assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_after_a_kill_at_any_change_to_the_folder(tmp_path):
    pairs = [{"prompt": "a " * i + "b", "chosen": "sun", "rejected": "rain 1"} for i in range(5)]
    options = {
        "model": tiny.saved(tmp_path / "model"),
        "data": write_rows(tmp_path / "d.jsonl", pairs),
    }
    options |= {"sft_epochs": 1, "prompts_per_step": 2, "checkpoint_steps": 1, "max_new_tokens": 2}
    stride = os.environ.get("RLKERN_KILL_STRIDE", "5")
    command = [sys.executable, "-m", "tests.killed_runs", tmp_path / "runs", stride, "hybrid-dpo"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(
        [*command, *flags(**options)], cwd=ROOT, env=env, check=True, stdout=subprocess.DEVNULL
    )
    folders, expected = list((tmp_path / "runs").iterdir()), outcome(tmp_path / "runs" / "whole")
    assert len(folders) > 10 and set(expected[0]) == {"model", "model-sft"}
    assert [own.name for own in folders if outcome(own) != expected] == []
