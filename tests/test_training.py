"""The command line from end to end, on tiny random models."""

import json

import pytest
import torch
import transformers

from benchmarks.nli import random_deberta
from rlkern.cli import main
from rlkern.cli.train import load_recipe, settings
from rlkern.recipes.t2t_grpo.example import word_problems
from rlkern.train.evaluate import summarize
from tests import tiny
from tests.kernels.test_encoder import SMALL
from tests.ranks import ROOT
from tests.tiny import read_lines, write_rows

PROBLEMS = [{"question": f"a {i} b", "answer": "3"} for i in range(40)]
QUESTIONS = [
    {"question": f"sun {i}", "answer": "rain", "explanation": "sun rain", "rating": i}
    for i in range(30)
]
BY_LENGTH = "tests.test_rewards:by_length"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def judges(tmp_path_factory, model):
    nli = random_deberta(str(tmp_path_factory.mktemp("nli")), **SMALL)
    return {"nli_model": nli, "second_nli_model": nli, "verifier": model}


def flags(**options):
    named = {name.replace("_", "-"): value for name, value in options.items()}
    return [
        f"--no-{name}" if value is False else f"--{name}={value}" for name, value in named.items()
    ]


def train(recipe, folder, model, rows=None, **options):
    data = {"data": write_rows(folder.with_suffix(".jsonl"), rows)} if rows else {}
    main(
        [
            "train",
            recipe,
            *flags(model=model, output_dir=folder, **{"max_new_tokens": 6} | data | options),
        ]
    )
    return json.loads((folder / "summary.json").read_text())


def weights(folder):
    transformers.AutoTokenizer.from_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def test_t2t_grpo_learns_and_writes_its_run(tmp_path, model, capsys):
    summary = train(
        "t2t-grpo", tmp_path / "run", model, PROBLEMS, max_steps=30, learning_rate=5e-3, beta=0.001
    )
    assert summary["after"]["accuracy"] >= summary["before"]["accuracy"] + 0.5
    rows = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 31))
    assert {"loss", "reward", "step_time", "entropy", "grad_norm"} <= set(rows[0])
    assert rows[0]["kl"] == pytest.approx(0, abs=1e-6) and rows[-1]["kl"] > 0.1
    assert weights(tmp_path / "run" / "model").keys() == weights(model).keys()
    assert "Held-out results" in capsys.readouterr().out


def test_a_seed_fixes_the_run(tmp_path, model):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        train("t2t-grpo", tmp_path / name, model, PROBLEMS, max_steps=2, seed=seed)
    a, b, c = (weights(tmp_path / name / "model")["lm_head.weight"] for name in "abc")
    assert torch.equal(a, b) and not torch.equal(a, c)


def test_long_prompts_are_counted_and_held_out_prompts_are_not_trained_on(tmp_path, model):
    rows = [*PROBLEMS, {"question": "a " * 20, "answer": "3"}]
    held = write_rows(tmp_path / "held.jsonl", PROBLEMS[:5])
    options = {"max_steps": 1, "instruction": "", "eval_data": held}
    summary = train("t2t-grpo", tmp_path / "run", model, rows, max_prompt_tokens=16, **options)
    assert summary["train"] == {"rows": 35, "skipped_long_prompts": 1}
    with pytest.raises(SystemExit, match="every train prompt is over 2 tokens"):
        train("t2t-grpo", tmp_path / "other", model, rows, max_prompt_tokens=2, **options)


def test_the_example_holds_out_its_numbers():
    numbers = [
        {
            tuple(w for w in q.replace(".", "").split() if w.isdigit())
            for q in (row["question"] for row in part)
        }
        for part in word_problems()
    ]
    assert numbers[0] and numbers[1] and not numbers[0] & numbers[1]


def test_bad_input_stops_before_a_model_loads_and_loses_nothing(tmp_path):
    with pytest.raises(SystemExit, match=r"run\.jsonl, line 41: there is no 'answer'"):
        train("t2t-grpo", tmp_path / "run", "no such model", [*PROBLEMS, {"question": "q"}])
    with pytest.raises(SystemExit, match="group_size must be at least 2"):
        train("t2t-grpo", tmp_path / "run", "no such model", group_size=1)
    assert not (tmp_path / "run").exists()
    with pytest.raises(SystemExit, match="is in use"):
        train("t2t-grpo", tmp_path, "no such model")


def test_an_own_reward_gets_trls_arguments(tmp_path, model):
    rows = [{"prompt": [{"role": "user", "content": f"a {i}"}], "word": "sun"} for i in range(20)]
    options = {"reward": f"{__name__}:share_of_word", "learning_rate": 5e-3}
    summary = train("t2t-grpo", tmp_path / "run", model, rows, max_steps=10, **options)
    assert summary["after"]["reward"] > summary["before"]["reward"] + 0.3
    with pytest.raises(SystemExit, match="T2T shaping and pass@k need 0 or 1"):
        train("t2t-grpo", tmp_path / "shaped", model, rows, alpha=0.2, **options)


def share_of_word(prompts, completions, word, **_):
    assert prompts[0][0]["role"] == "user"
    return [
        own[0]["content"].split().count(w) / 6 for own, w in zip(completions, word, strict=True)
    ]


def test_schedules_and_several_updates_a_rollout(tmp_path, model):
    options = {"schedule": "cosine", "warmup_steps": 1, "updates_per_rollout": 2, "epsilon": 0.05}
    train("t2t-grpo", tmp_path / "run", model, PROBLEMS, max_steps=4, learning_rate=0.01, **options)
    rows = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert [row["learning_rate"] for row in rows] == pytest.approx([0.005, 0.01, 0.0075, 0.0025])
    assert ["time/sample" in row for row in rows] == [True, False, True, False]
    assert [row["clip_ratio/region_mean"] > 0 for row in rows] == [False, True, False, True]


def test_tensorboard_only_when_asked(tmp_path, model):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train("t2t-grpo", tmp_path / "off", model, PROBLEMS, max_steps=1)
    assert not list(tmp_path.rglob("events.*"))
    train("t2t-grpo", tmp_path / "on", model, PROBLEMS, max_steps=2, report_to="tensorboard")
    events = EventAccumulator(str(tmp_path / "on" / "rlkern")).Reload().Scalars("reward")
    logged = [row["reward"] for row in read_lines(tmp_path / "on" / "metrics.jsonl")]
    assert [event.value for event in events] == pytest.approx(logged)
    with pytest.raises(SystemExit, match="report_to names 'board'"):
        train("t2t-grpo", tmp_path / "bad", model, PROBLEMS, report_to="board")


def test_eval_counts_pass_at_k(tmp_path, model):
    rows = [{"question": f"a {i}", "right": n} for i, n in enumerate([0, 1, 4])]
    options = {"data": write_rows(tmp_path / "in.jsonl", rows), "output": tmp_path / "out.json"}
    given = flags(model=model, samples=4, max_new_tokens=6, reward=f"{__name__}:first_n", **options)
    main(["eval", *given])
    out = json.loads((tmp_path / "out.json").read_text())
    # One right sample of four is among two drawn in 3 of the 6 ways.
    assert [out[f"pass@{k}"] for k in (1, 2, 4)] == pytest.approx([5 / 12, 1.5 / 3, 2 / 3])
    right = [row["length"] for row in out["completions"] if row["correct"]]
    assert len(right) == 5 and out["mean_length_correct"] == pytest.approx(sum(right) / 5)
    assert out["intervals"]["pass@4"] == pytest.approx([0.2077, 0.9385], abs=1e-4)  # Wilson's
    with pytest.raises(SystemExit, match="must be a new file"):
        main(["eval", *given])


def test_a_rate_at_its_limit_still_has_an_interval():
    intervals = summarize([{"never": 0, "always": True, "length": 3}] * 8).intervals
    # With no success in n, Wilson's upper bound is z^2 / (n + z^2).
    assert intervals["never"] == pytest.approx([0, 3.8415 / 11.8415], abs=1e-5)
    assert intervals["always"] == pytest.approx([8 / 11.8415, 1], abs=1e-5)
    assert intervals["length"] == [3, 3]


def first_n(right, **_):
    return [i % 4 < n for i, n in enumerate(right)]


@pytest.mark.parametrize("name", ["t2t-grpo", "hybrid-dpo", "search-r1"])
def test_the_papers_configs_load(name):
    recipe = load_recipe(name)
    config, _ = settings(name, recipe, [f"--config={ROOT}/configs/{name}.yaml", "--data=a.jsonl"])
    assert config != recipe(data="a.jsonl")


def test_hybrid_dpo_then_its_pair_file(tmp_path, model, judges):
    options = judges | {
        "verifier": BY_LENGTH,
        "reward": "verifier",
        "learning_rate": 3e-3,
        "max_new_tokens": 5,
    }
    summary = train(
        "hybrid-dpo",
        tmp_path / "run",
        model,
        QUESTIONS,
        sft_epochs=1,
        sft_weight=0,  # with these two, the loss and the ranking are the source's
        balance=False,
        epochs=6,
        temperature=2,
        **options,
    )
    names = {
        "nli",
        "masked_nli",
        "second_nli",
        "coverage",
        "verifier",
        "mean_length",
        "repetition",
        "restatement",
        "seconds",
    }
    assert names <= set(summary["before"]) == set(summary["intervals"]["after"])
    rows, pairs = (read_lines(tmp_path / "run" / name) for name in ("metrics.jsonl", "pairs.jsonl"))
    dpo = [row for row in rows if row["stage"] == "dpo"]
    assert rows[0]["stage"] == "sft"
    assert dpo[0]["loss"] == pytest.approx(0.693147, abs=1e-4)  # the reference is the SFT model
    assert dpo[-1]["loss"] < 0.6
    assert len(read_lines(tmp_path / "run" / "candidates.jsonl")) == 3 * 27
    assert len(pairs) == summary["pairs"]["kept"] > 0
    assert all(len(pair["chosen"].split()) > len(pair["rejected"].split()) for pair in pairs)

    again = train(
        "hybrid-dpo", tmp_path / "again", model, data=tmp_path / "run" / "pairs.jsonl", max_steps=2
    )
    assert again["steps"] == 2 and "accuracy" in again["after"]


def test_the_hybrid_example_runs(tmp_path, model, judges):
    summary = train("hybrid-dpo", tmp_path / "run", model, max_steps=1, min_gap=0, **judges)
    assert summary["held_out"]["rows"] == 16 and summary["steps"] == 1


def test_no_pairs_says_why(tmp_path, model, judges):
    with pytest.raises(
        SystemExit, match=r"0 pairs from 27 questions.*had best and worst closer than 2"
    ):
        train("hybrid-dpo", tmp_path / "run", model, QUESTIONS, min_gap=2, **judges)


@pytest.mark.parametrize(
    ("recipe", "file"),
    [
        ("t2t-grpo", "gsm8k-train.jsonl"),
        ("t2t-grpo", "math500-first300.jsonl"),
        ("hybrid-dpo", "copa-sse-train.jsonl"),
        ("hybrid-dpo", "gsm8k-test.jsonl"),
    ],
)
def test_public_files_as_they_stand(tmp_path, model, judges, public_data, recipe, file):
    options = judges | {"min_gap": 0} if recipe == "hybrid-dpo" else {}
    assert (
        train(
            recipe,
            tmp_path / "run",
            model,
            data=public_data / file,
            max_steps=1,
            eval_size=4,
            **options,
        )["steps"]
        == 1
    )


def test_score(tmp_path, judges, capsys):
    rows = [row | {"explanation": "sun " * (1 + row["rating"] // 8)} for row in QUESTIONS]
    options = flags(
        data=write_rows(tmp_path / "in.jsonl", rows),
        output=tmp_path / "out.jsonl",
        **judges | {"verifier": BY_LENGTH},
    )
    main(["score", *options])
    assert [row["verifier"] for row in read_lines(tmp_path / "out.jsonl")][::8] == [
        0.25,
        0.5,
        0.75,
        1,
    ]
    assert "Rank correlation of verifier with 30 ratings: 0.9" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="File exists"):
        main(["score", *options])
