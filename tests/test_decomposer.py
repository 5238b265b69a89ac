"""A random model writes no plan, so most of these runs sample from a script."""

import re
from contextlib import nullcontext
from pathlib import Path
from random import Random

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rlkern import Trainer
from rlkern.cli.config_file import read_config
from rlkern.cli.train import settings
from rlkern.options import InputError, RunError
from rlkern.recipes.decomposer.demonstrations import subjects
from rlkern.recipes.decomposer.example import machines
from rlkern.recipes.decomposer.recipe import DecomposeR
from rlkern.rollout.sampler import Completion
from rlkern.train.update import Optimizer
from tests import tiny
from tests.server import serving
from tests.test_plans import aggregate, answer, search, text
from tests.tiny import read_lines

WORDS = ("amber pump", "cedar loom", "hot air", "rust", "history")
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant>{% endif %}"
)


def byte_tokenizer(template=TEMPLATE):
    alphabet = ["<pad>", "<unk>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    own = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, chat_template=template, eos_token="<end>"
    )


def network():
    return tiny.model(vocab_size=259, max_position_embeddings=2048, num_hidden_layers=1)


class Script:
    """Follows the protocol, with seeded choices. One draft in four is not a plan."""

    def __init__(self, policy):
        self.tokenizer = policy.tokenizer

    def loaded(self):
        return nullcontext()

    def reply(self, said, rng):
        if said.startswith("Plan"):
            nodes = search("S", rng.choice(WORDS)), aggregate("A", "S", points=rng.sample(WORDS, 2))
            return text(*nodes, aggregate("B", "A"), answer("B")) if rng.random() < 0.75 else "No."
        if "Keep or revise?" in said:
            return '{"action": "keep", "fetch": ["S-R1"]}'
        cited = f"{rng.choice(WORDS)} [S-R1][S-R9]."
        return "\n".join(f"{id}: {cited}" for id in re.findall(r"(?m)^(\w) \(from", said)) or cited

    def generate(self, requests, settings):
        completions = []
        for prompt, budget, seed in requests:
            said = self.tokenizer.decode(prompt).rpartition("user>")[2]
            ids = (*self.tokenizer.encode(self.reply(said, Random(seed))), 2)
            kept = ids[:budget]
            completions.append(
                Completion(kept, (0.0,) * len(kept), "eos" if kept == ids else "length")
            )
        return completions


def by_length(questions, criteria, answers):
    return [min(1, len(own) / 20) for own in answers]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    model = network()
    encoder = transformers.AutoModel.from_config(tiny.config("bert", vocab_size=259))
    for name, own in {"policy": model, "encoder": encoder}.items():
        own.save_pretrained(folder / name)
        byte_tokenizer().save_pretrained(folder / name)
    return {
        "model": folder / "policy",
        "embedding_model": folder / "encoder",
        "sampler": f"{__name__}:Script",
        "judge": f"{__name__}:by_length",
        "max_new_tokens": 500,
        "sft_steps": 3,
        "max_steps": 3,
        "answerer_steps": 3,
        "prompts_per_step": 2,
        "group_size": 3,
        "eval_size": 6,
        "learning_rate": 1e-3,
    }


def train(folder, options, **changes):
    given = options | changes | {"output_dir": folder}
    flags = [f"--{name.replace('_', '-')}={own}" for name, own in given.items() if own is not None]
    config, _ = settings("decomposer", DecomposeR, flags)
    return Trainer.run_recipe("decomposer", config, resume=True)


@pytest.fixture(scope="module")
def whole(tmp_path_factory, options):
    folder = tmp_path_factory.mktemp("whole")
    return folder, train(folder, options)


def test_stages_log_every_term(whole):
    folder, summary = whole
    rows = read_lines(folder / "metrics.jsonl")
    assert [row["stage"] for row in rows] == ["sft"] * 3 + ["planner"] * 3 + ["answerer"] * 3
    assert all(row["grad_norm"] > 0 for row in rows)
    for row in rows[3:6]:
        terms = [row[f"planner/{name}"] for name in ("coverage", "search", "expressiveness")]
        assert row["reward"] == pytest.approx(0.4 * terms[0] + 0.3 * terms[1] + 0.3 * terms[2])
    for row in rows[6:]:
        terms = [row[f"answerer/{name}"] for name in ("execution", "judge", "use")]
        assert row["reward"] == pytest.approx(0.5 * terms[0] + 0.25 * terms[1] + 0.25 * terms[2])
    assert summary["demonstrations"]["source"] == "template-built"
    assert {"before", "after-planner", "after"} < summary.keys()


@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ({"max_steps": 1, "sft_steps": None}, [1, 1, 1]),  # the example has more of each
        ({"max_steps": None, "sft_steps": 2, "planner_steps": 1}, [2, 1, 1]),
    ],
)
def test_max_steps_limits_every_stage(tmp_path, options, given, steps):
    train(tmp_path, options, eval_size=1, **given)
    stages = [row["stage"] for row in read_lines(tmp_path / "metrics.jsonl")]
    assert [stages.count(name) for name in ("sft", "planner", "answerer")] == steps


def test_demonstrations_search_for_a_questions_subject_and_not_its_stock_phrases():
    rows, _, passages = machines()
    found = subjects([row["question"] for row in rows])
    for phrases, passage in zip(found, passages[::4], strict=True):
        assert phrases in ([passage.title], [f"{passage.title} work"])
    assert subjects(["Is it known?"] * 9) == [["known"]] * 9


def test_each_reference_is_the_stage_before(whole):
    kl = [row["kl"] for row in read_lines(whole[0] / "metrics.jsonl")[3:]]
    assert max(kl[0], kl[3]) < 1e-8 and min(kl[2], kl[5]) > 1e-6


def test_held_out_records(whole):
    rows = read_lines(whole[0] / "eval-after.jsonl")
    valid, invalid = ([row for row in rows if ("plan" in row) == own] for own in (True, False))
    assert valid and invalid
    for row in valid:
        assert [span["origin"] for span in row["spans"]] == ["model", "environment"] * 4 + ["model"]
        assert list(row["sources"]) == ["S-R1"] and row["answerer/made_up_citations"] == 1
        assert row["reward"] == row["planner/reward"] > 0 and row["planner/fetches"] == 1
    for row in invalid:
        assert row["error"] == "draft: there is no JSON object"
        assert row["reward"] == row["answerer/reward"] == 0


def assert_same_run(folder, other):
    weights = [load_file(own / "model" / "model.safetensors") for own in (folder, other)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert read_lines(folder / "samples.jsonl") == read_lines(other / "samples.jsonl")


@pytest.mark.parametrize("step", [2, 4, 5, 7, 9])
def test_resume_in_each_stage(step, whole, options, tmp_path, monkeypatch):
    check = Optimizer.checked_norm

    def fail(optimizer, loss, number):
        if number == step:
            raise RunError("stopped by the test")
        return check(optimizer, loss, number)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="by the test"):
        patch.setattr(Optimizer, "checked_norm", fail)
        train(tmp_path, options)
    assert len(read_lines(tmp_path / "metrics.jsonl")) == step - 1
    train(tmp_path, options)
    assert_same_run(tmp_path, whole[0])


def test_later_stages_from_the_cold_start(whole, options, tmp_path):
    train(tmp_path, options, model=whole[0] / "model-sft", stages="planner,answerer")
    weights = [load_file(own / "model" / "model.safetensors") for own in (tmp_path, whole[0])]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_judge_outage_stops_the_run_and_scores_nothing(options, tmp_path):
    given = options | {"judge_retries": 0, "stages": "answerer", "max_steps": 2}
    log, fine = tmp_path / "metrics.jsonl", {"choices": [{"message": {"content": "3"}}]}
    with (
        serving(lambda body: 500 if log.exists() and log.read_text() else fine) as (url, _),
        pytest.raises(RunError, match="HTTP 500"),
    ):
        train(tmp_path, given, judge_url=url)
    assert len(read_lines(log)) == 1
    with serving(lambda body: fine) as (url, _):
        train(tmp_path, given, judge_url=url)
    assert [row["answerer/judge"] for row in read_lines(log)] == [0.5, 0.5]


def test_files_and_a_retrieval_server(options, tmp_path):
    data = tiny.write_rows(tmp_path / "q.jsonl", [{"question": f"Why {own}?"} for own in WORDS])
    hit = {"document": {"id": 1, "contents": '"T"\nfrom the server'}}
    given = {"data": data, "plan_instruction": "Plan.", "review_instruction": "Keep or revise?"}
    with serving(lambda body: {"result": [[hit]] * len(body["queries"])}) as (url, _):
        summary = train(tmp_path / "run", options | given, retriever_url=url, stages="planner")
    samples = read_lines(tmp_path / "run" / "samples.jsonl")
    assert any("[S-R1] T: from the server" in row["completion"] for row in samples)
    assert "answerer/reward" not in summary["after"]
    with pytest.raises(InputError, match="needs --corpus"):
        train(tmp_path / "other", options | given)


def test_a_model_that_writes_no_plan(options, tmp_path):
    with pytest.raises(InputError, match="none of 2 plans is valid"):
        train(tmp_path, options, sampler=None, max_steps=1, max_new_tokens=8)
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["reward"] == 0
    assert (tmp_path / "model-planner").is_dir()


def test_an_answer_that_the_judge_does_not_rate_is_left_out_and_counted(options, tmp_path):
    def respond(body):
        text = "I cannot say." if "Answer: rust" in str(body) else "3"
        return {"choices": [{"message": {"content": text}}]}

    with serving(respond) as (url, _):
        train(tmp_path, options, judge_url=url, stages="answerer", max_steps=4)
    rows = read_lines(tmp_path / "metrics.jsonl")
    assert 0 < sum(row["completions/unscored_ratio"] for row in rows) < 2
    assert {row["answerer/judge"] for row in rows} == {0.5}


@pytest.mark.parametrize("stages", ["", "judge", "planner,sft", "sft,sft"])
def test_bad_stages(stages):
    with pytest.raises(InputError, match="stages must be"):
        DecomposeR(stages=stages)


def test_the_papers_settings():
    path = Path(__file__).parents[1] / "configs" / "decomposer.yaml"
    config, _ = settings("decomposer", DecomposeR, [f"--config={path}", "--data=questions.jsonl"])
    assert (config.group_size, config.learning_rate, config.lora_rank) == (6, 4e-6, 64)


def test_the_cpu_settings_are_the_examples():
    path = Path(__file__).parents[1] / "configs" / "decomposer-cpu.yaml"
    assert read_config(str(path), DecomposeR) == DecomposeR.EXAMPLE
