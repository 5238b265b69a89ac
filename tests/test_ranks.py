"""Two gloo ranks, with whole and with sharded weights, against one process."""

import json

import pytest
import torch

from benchmarks.nli import random_deberta
from rlkern.cli import main
from tests import tiny, two_ranks
from tests.kernels.test_encoder import SMALL
from tests.ranks import on_two_ranks
from tests.test_training import BY_LENGTH, flags, weights
from tests.tiny import read_lines

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="compares with one CPU process")
GRPO = ["t2t-grpo", "--reward=tests.two_ranks:reward", "--beta=0.1", "--group-size=3"]
RUNS = {
    "ddp": GRPO,
    "fsdp": [*GRPO, "--fsdp", "--gradient-checkpointing"],
    "fsdp-lora": [*GRPO, "--fsdp", "--lora-rank=2"],
    "dpo": ["hybrid-dpo", "--fsdp", "--min-gap=0", "--reward=verifier", f"--verifier={BY_LENGTH}"],
}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    model, nli = tiny.saved(folder / "model"), random_deberta(str(folder / "nli"), **SMALL)
    sizes = {"max_steps": 4, "max_new_tokens": 6, "eval_size": 1, "micro_batch_tokens": 30}

    def command(name, output):
        judges = flags(nli_model=nli, second_nli_model="") if name == "dpo" else []
        options = {"model": model, "output_dir": folder / output, "learning_rate": 1e-3}
        return ["train", *RUNS[name], *judges, *flags(**sizes, **options, prompts_per_step=1)]

    commands = [(None, command(name, name)) for name in RUNS]
    failures = {"resumed": "outage", "resumed-alone": "outage", "terminated": "signal"}
    commands += [(failure, command("fsdp", output)) for output, failure in failures.items()]
    commands += [(None, [*command("fsdp", name), "--resume"]) for name in ("resumed", "terminated")]
    printed = on_two_ranks("-m", "tests.two_ranks", folder, json.dumps(commands))
    return folder, command, printed


def test_a_step_has_the_same_gradients_for_any_split(started):
    first, second = (torch.load(started[0] / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, [two_ranks.step_results(1000)] * 2)
    assert first[0]["one idle"][0] == 1


def assert_same_run(a, b):
    """Adam's first steps turn a gradient of rounding noise into a whole step, so weights differ."""
    rows = (
        [[row["loss"], row["grad_norm"]] for row in read_lines(own / "metrics.jsonl")]
        for own in (a, b)
    )
    torch.testing.assert_close(*map(torch.tensor, rows), rtol=1e-3, atol=1e-5)
    start = tiny.model().state_dict()
    moves = [
        torch.cat([(own[k] - start[k]).flatten() for k in start])
        for own in (weights(a / "model"), weights(b / "model"))
    ]
    assert (moves[0] - moves[1]).norm() < 1e-2 * moves[1].norm()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_matches_one_process(started, name):
    folder, command, _ = started
    main(command(name, f"{name}-alone"))
    assert_same_run(folder / name, folder / f"{name}-alone")


def test_a_failure_on_one_rank_stops_both_and_resumes_on_any_number(started):
    folder, command, _ = started
    torch.testing.assert_close(
        *(weights(folder / own / "model") for own in ("resumed", "fsdp")), rtol=0, atol=0
    )
    assert len(read_lines(folder / "resumed-alone" / "metrics.jsonl")) == 2
    main([*command("fsdp", "resumed-alone"), "--resume"])
    assert_same_run(folder / "resumed-alone", folder / "fsdp")


def test_sigterm_while_a_reward_hangs_saves_the_last_step(started):
    folder, _, printed = started
    assert f"--resume {folder / 'terminated'} continues from step 2" in printed
    torch.testing.assert_close(
        *(weights(folder / name / "model") for name in ("terminated", "fsdp")), rtol=0, atol=0
    )


def test_ranks_wait_a_day_for_each_other(started):
    assert started[2].count("time-out: 1 day") == 2


def test_a_script_trains_each_ranks_loaded_model(started, tmp_path, monkeypatch):
    first, second = (torch.load(started[0] / f"python{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    monkeypatch.chdir(tmp_path)
    (shared,) = (started[0] / "runs").iterdir()
    torch.testing.assert_close(first, weights(shared / "model"), rtol=0, atol=0)
    assert_same_run(shared, two_ranks.from_python()[0])
