"""Watching, stopping, moving and extending a run, from the command line."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlkern.cli import main
from rlkern.train.update import Optimizer
from tests.ranks import ROOT
from tests.server import serving
from tests.test_resume import EVENTS, fail, outcome
from tests.test_training import BY_LENGTH, QUESTIONS, flags, judges  # noqa: F401
from tests.tiny import read_lines, write_rows
from tests.trainer.common import QUICK, ROWS, SAMPLED

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU adds in no fixed order")


@pytest.fixture
def run(model):
    write_rows(Path("rows.jsonl"), ROWS)

    def run(folder, *more, recipe="grpo", events=None):
        EVENTS.clear()
        EVENTS.update(events or {})
        options = SAMPLED | {"reward": "tests.test_resume:reward"} if recipe == "grpo" else QUICK
        given = flags(model=model, data="rows.jsonl", output_dir=folder, **options)
        main(["train", recipe, *given, *more])
        return Path(folder)

    return run


def steps(folder, name="metrics"):
    return [row["step"] for row in read_lines(Path(folder, f"{name}.jsonl"))]


@pytest.mark.parametrize(
    ("recipe", "more"),
    [("grpo", ["--beta=0.1", "--updates-per-rollout=2"]), ("dpo", []), ("sft", [])],
)
def test_more_steps_for_a_finished_run_equal_a_longer_run(run, recipe, more):
    more = [*more, "--eval-steps=3"]
    run("extended", *more, "--max-steps=3", recipe=recipe)
    main(["train", recipe, "--resume=extended", "--max-steps=7"])
    extended, whole = (
        outcome(Path("extended")),
        outcome(run("whole", *more, "--max-steps=7", recipe=recipe)),
    )
    if recipe != "dpo":  # whose reference is computed again, in other micro-batches
        assert extended[0] == whole[0]
    for row, expected in zip(extended[1]["metrics.jsonl"], whole[1]["metrics.jsonl"], strict=True):
        assert row["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert steps("extended", "held-out") == [0, 3, 6, 7]
    with pytest.raises(SystemExit, match="max_steps is 5, but the run has taken 7"):
        main(["train", recipe, "--resume=extended", "--max-steps=5"])
    assert Path("extended/summary.json").exists()


def test_evaluations_and_kept_models_do_not_change_a_run(run):
    watched = run(
        "watched", "--max-steps=4", "--eval-steps=1", "--save-steps=2", "--save-dtype=bfloat16"
    )
    assert steps(watched, "held-out") == [0, 1, 2, 3, 4]
    kept, short = load_file(watched / "model-step-2/model.safetensors"), run("short")
    expected = {k: v.bfloat16() for k, v in load_file(short / "model/model.safetensors").items()}
    torch.testing.assert_close(kept, expected, rtol=0, atol=0)
    assert (watched / "model-step-4").is_dir()


def test_sigterm_while_a_reward_hangs_or_between_a_batchs_updates(run, monkeypatch):
    def hang():
        try:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(600)
        except Exception:  # as a reward that guards its own errors does
            time.sleep(600)

    more = ["--max-steps=6", "--updates-per-rollout=2"]
    with pytest.raises(SystemExit, match="130"):
        run("broken", *more, events={2: hang})
    assert Path("broken/checkpoints/0-2").is_dir()

    def step(optimizer, rate, stock=Optimizer.step):
        signal.raise_signal(signal.SIGTERM)
        stock(optimizer, rate)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Optimizer, "step", step)
        run("broken", *more, "--resume")
    assert Path("broken/checkpoints/0-3").is_dir()
    assert outcome(run("broken", *more, "--resume")) == outcome(run("whole", *more))


def test_a_reward_that_exits_or_changes_folder(run, tmp_path):
    with pytest.raises(SystemExit, match=r"a reward called sys.exit\(0\)"):
        run("run", events={1: lambda: os.chdir("/"), 2: lambda: sys.exit(0)})
    assert Path.cwd() == tmp_path and Path("run/checkpoints/0-1").is_dir()


def test_resuming_from_another_folder(run, model, tmp_path, monkeypatch):
    shutil.copytree(model, "local")
    Path("nearby.py").write_text("from tests.test_resume import reward")
    more = ["--model=local", "--reward=nearby:reward"]
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match="judge"):
        run("broken", *more, events={4: fail})
    whole = outcome(run("whole", *more))
    assert {"rewards/reward/mean", "rewards/reward-2/mean"} <= whole[1]["metrics.jsonl"][0].keys()
    del sys.modules["nearby"]
    monkeypatch.chdir("local")
    main(["train", "grpo", "--resume=../broken"])
    assert outcome(tmp_path / "broken") == whole


@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_an_option_can_be_corrected_after_a_failure_before_step_1(run, resume):
    with pytest.raises(SystemExit, match="judge"):
        run("run", events={1: fail})
    corrected = run("run", "--max-new-tokens=3", *resume)
    assert outcome(corrected) == outcome(run("whole", "--max-new-tokens=3"))


def constant(completions):
    return [1] * len(completions)


def test_steps_with_no_signal_are_named_and_stop_a_new_run(model, capsys):
    data = write_rows(Path("rows.jsonl"), ROWS)
    argv = ["train", "grpo", *flags(model=model, data=data, reward=f"{__name__}:constant")]
    with pytest.raises(SystemExit, match=r"first 20 steps of grpo, every advantage was 0"):
        main(
            [
                *argv,
                "--output-dir=run",
                "--max-steps=22",
                "--prompts-per-step=2",
                "--max-new-tokens=40",
            ]
        )
    assert "No signal for 5 steps: every advantage was 0" in capsys.readouterr().out
    main(["train", "grpo", "--resume=run"])
    assert "22 of 22 steps had no signal" in capsys.readouterr().out
    assert (
        sum(json.loads(Path("run/summary.json").read_text())["steps_without_signal"].values()) == 22
    )


def test_steps_that_are_all_cut_off_are_named(run, monkeypatch):
    monkeypatch.setattr("rlkern.models.policy.Policy.eos_ids", [])
    reasons = json.loads((run("run") / "summary.json").read_text())["steps_without_signal"]
    assert reasons == {"every completion was cut off (raise --max-new-tokens)": 2}


VERIFIED = []


def verifier(questions, explanations):
    VERIFIED.append(len(explanations))
    if len(VERIFIED) == 4:
        signal.raise_signal(signal.SIGTERM)
    return [1 + min(4, len(text.split())) for text in explanations]


def test_hybrid_dpo_keeps_its_candidates_and_extends_with_new_pairs(model, judges):  # noqa: F811
    options = judges | {"verifier": f"{__name__}:verifier", "reward": "verifier", "temperature": 2}
    options |= {"max_new_tokens": 5, "sample_batch_size": 6, "prompts_per_step": 2}
    data = write_rows(Path("q.jsonl"), QUESTIONS)
    argv = ["train", "hybrid-dpo", *flags(**options, model=model, data=data), "--output-dir=run"]
    with pytest.raises(SystemExit, match="130"):
        main([*argv, "--max-steps=3"])
    main([*argv, "--max-steps=3", "--resume"])
    first = read_lines(Path("run/pairs.jsonl"))
    main([*argv, "--max-steps=5", "--resume"])
    pairs, held = read_lines(Path("run/pairs.jsonl")), len(read_lines(Path("run/eval-after.jsonl")))
    assert pairs[: len(first)] == first and len(first) < 10 <= len(pairs)
    # Four evaluations, and the one call that the signal cut short.
    assert sum(VERIFIED) == 4 * held + 6 + len(read_lines(Path("run/candidates.jsonl")))


def test_a_token_in_a_url_is_not_saved(model, capsys):
    hit = {"document": {"id": "1", "contents": "sun"}}
    data = write_rows(Path("rows.jsonl"), ROWS)
    argv = ["train", "search-r1", *flags(model=model, data=data, max_steps=1, max_new_tokens=3)]
    with serving(lambda body: {"result": [[hit]] * len(body["queries"])}) as (url, requests):
        main([*argv, "--output-dir=run", f"--retriever-url={url}/s3cret/retrieve"])
    assert requests[0].path == "/s3cret/retrieve" and "s3cret" not in capsys.readouterr().out
    assert not [p for p in Path("run").rglob("*") if p.is_file() and b"s3cret" in p.read_bytes()]
    with pytest.raises(SystemExit, match="give it again"):
        main(["train", "search-r1", "--resume=run", "--max-steps=2"])


@pytest.fixture
def old_runs(monkeypatch):
    """Stopped partway by rlkern 0.2.0, beside what it logs when it is not stopped."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "format_2_runs", "old"))


@pytest.mark.parametrize("recipe", ["t2t-grpo", "hybrid-dpo"])
def test_a_format_2_run_resumes_with_its_held_out_rows_and_its_order(old_runs, recipe):
    main(["train", recipe, f"--resume={recipe}"])
    before, after = (read_lines(Path(recipe, f"eval-{name}.jsonl")) for name in ("before", "after"))
    assert [row["prompt"] for row in after] == [row["prompt"] for row in before]
    logs = read_lines(Path(recipe, "metrics.jsonl")), read_lines(Path(f"{recipe}-unbroken.jsonl"))
    for row, expected in zip(*logs, strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
    main(["train", recipe, f"--resume={recipe}", "--max-steps=6"])
    assert [row["prompt"] for row in read_lines(Path(recipe, "eval-after.jsonl"))] == [
        row["prompt"] for row in before
    ]
    main(["report", recipe])


def test_a_format_2_run_refuses_other_data(old_runs):
    write_rows(Path("problems.jsonl"), read_lines(Path("problems.jsonl"))[::-1])
    with pytest.raises(SystemExit, match="data has changed"):
        main(["train", "t2t-grpo", "--resume=t2t-grpo"])
