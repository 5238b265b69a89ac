"""Today's models and data, from the command line."""

import json
from pathlib import Path

import pytest
import transformers
from safetensors import safe_open

from rlkern.cli import main
from tests import tiny, todays_models
from tests.test_decomposer import TEMPLATE, byte_tokenizer, network
from tests.test_training import flags
from tests.trainer.common import ROWS, SAMPLED


def train(recipe, model, data, *more):
    main(["train", recipe, *flags(model=model, data=data, output_dir="run", max_steps=2), *more])
    return json.loads(Path("run/summary.json").read_text())


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("name", todays_models.MODELS)
def test_each_model_trains_and_comes_back_as_it_was(name, rank):
    options = flags(**SAMPLED, lora_rank=rank, reward="tests.trainer.common:sunny", eval_size=1)
    train(
        "grpo", todays_models.save(name, "model"), tiny.write_rows(Path("d.jsonl"), ROWS), *options
    )
    for row in tiny.read_lines(Path("run/metrics.jsonl")):
        assert row["grad_norm"] > 0 and row["sampling/sampling_logp_difference/mean"] < 1e-4
    saved = [Path("model"), Path("run/model")]
    classes = [transformers.AutoConfig.from_pretrained(folder).architectures for folder in saved]
    keys = [safe_open(folder / "model.safetensors", "pt").keys() for folder in saved]
    assert classes[0] == classes[1] and keys[0] == keys[1]
    assert {path.name for path in saved[0].iterdir()} <= {path.name for path in saved[1].iterdir()}


@pytest.mark.parametrize(
    ("recipe", "file", "skipped"),
    [
        ("t2t-grpo", "../cases/files/choice-index.jsonl", 0),
        ("t2t-grpo", "../cases/files/content-parts.jsonl", 0),
        ("t2t-grpo", "../cases/files/final-answer-list.jsonl", 0),
        ("t2t-grpo", "../cases/files/gold-in-a-list.jsonl", 0),
        ("t2t-grpo", "../cases/files/one-empty-answer.jsonl", 1),
        ("hybrid-dpo", "../cases/files/from-value-turns.jsonl", 0),
        ("hybrid-dpo", "../cases/files/implicit-prompt-text.jsonl", 0),
        ("hybrid-dpo", "../cases/files/one-empty-reply.jsonl", 1),
        ("hybrid-dpo", "../cases/files/system-and-question.jsonl", 0),
        ("grpo", "minerva.jsonl", 0),
        ("grpo", "olympiadbench.jsonl", 0),
        ("dpo", "sharegpt-pairs.json", 0),
        ("sft", "sharegpt-pairs.json", 0),
    ],
)
def test_files_train_as_they_stand(public_data, recipe, file, skipped):
    if not (public_data / file).exists():
        pytest.skip(f"{file} is not in RLKERN_DATA")
    model = tiny.saved("model", tiny.model(max_position_embeddings=2048))
    more = ["--max-new-tokens=4"] * (recipe not in ("dpo", "sft"))
    summary = train(recipe, model, public_data / file, *more, "--eval-size=2")
    assert (summary["steps"], len(summary.get("train_skipped_rows", ()))) == (2, skipped)


def test_a_gold_that_cannot_be_checked_is_listed_before_the_model_loads(capsys):
    rows = [{"question": "a", "answer": "So:\n####"}, *ROWS]
    with pytest.raises(SystemExit, match="none"):
        train("grpo", "./none", tiny.write_rows(Path("d.jsonl"), rows))
    assert "Skipped 1 train rows:\n  d.jsonl, line 1: the answer" in capsys.readouterr().out


def test_a_dry_run_marks_the_trained_tokens_and_writes_nothing(capsys):
    for part in (network(), byte_tokenizer("{{ mood }}" + TEMPLATE)):
        part.save_pretrained("model")
    rows = [{"prompt": "Code?", "chosen": "  x\x1b[2J", "rejected": "[red]y"}, {"prompt": "Held.", "chosen": "a", "rejected": "b"}]  # fmt: skip
    files = [tiny.write_rows(Path(f"{i}.jsonl"), [row]) for i, row in enumerate(rows)]
    argv = ["train", "dpo", "--model=model", f"--data={files[0]}", f"--eval-data={files[1]}"]
    main([*argv, "--dry-run", "--system-prompt=Be brief.", '--chat-template-kwargs={"mood": "!"}'])
    shown, start = capsys.readouterr().out, "!system>Be brief.<end>\nuser>Code?<end>\nassistant>"
    assert f"{start}⟦  x\\x1b[2J<end>⟧" in shown and f"{start}⟦[red]y<end>⟧" in shown
    assert not Path("runs").exists()


def broken(completions):
    return ["high"] * len(completions)


def test_a_dry_run_calls_the_rewards(model):
    data, options = tiny.write_rows(Path("d.jsonl"), ROWS), ["--dry-run", "--max-new-tokens=4"]
    with pytest.raises(SystemExit, match="the reward broken gave 'high'"):
        train("grpo", model, data, *options, f"--reward={__name__}:broken")
    assert not Path("run").exists()
