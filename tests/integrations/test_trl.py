"""`rlkern.patch` against stock TRL: the same losses, gradient norms and metrics."""

import copy
import json
import math
import os
from contextlib import nullcontext
from functools import partial
from itertools import product

import peft
import pytest
import torch
import trl.trainer.utils

import rlkern
from rlkern.cli import main
from rlkern.cli.bench.step import table
from rlkern.models.compiling import Compiler
from rlkern.options import InputError
from tests import tiny, todays_models
from tests.integrations.trl_runs import assert_same_training, half_dead, trainer

pytestmark = pytest.mark.filterwarnings("error:rlkern uses the full logits")
TWO_MICRO_BATCHES = {"gradient_accumulation_steps": 2}
OFF_POLICY = {"num_iterations": 2, "epsilon": 0.01, **TWO_MICRO_BATCHES}
DPO_TYPES = "sigmoid hinge ipo exo_pair nca_pair robust bco_pair sppo_hard aot aot_unpaired apo_zero apo_down discopop sft sigmoid_norm"
RUNS = [
    *(
        ("GRPO", {"loss_type": kind, **OFF_POLICY})
        for kind in ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
    ),
    (
        "GRPO",
        {
            "importance_sampling_level": "sequence",
            "top_entropy_quantile": 0.5,
            "gradient_accumulation_steps": 2,
        },
    ),
    ("GRPO", {"cast_lm_head_to_fp32": True, "entropy_coef": 0.1, **TWO_MICRO_BATCHES}),
    # A generation that ends inside an optimiser step, and rows that have no scored token.
    (
        "GRPO",
        {
            "steps_per_generation": 3,
            "max_steps": 3,
            "mask_truncated_completions": True,
            **TWO_MICRO_BATCHES,
        },
    ),
    ("RLOO", OFF_POLICY),
    *(("DPO", {"loss_type": [kind], "label_smoothing": 0.1}) for kind in DPO_TYPES.split()),
    ("DPO", {"use_weighting": True, "ld_alpha": 0.5}),
    ("DPO", {"precompute_ref_log_probs": True}),
    ("KTO", {"loss_type": "kto"}),
    ("KTO", {"loss_type": "apo_zero_unpaired"}),
    ("SFT", {}),
    ("SFT", {"loss_type": "dft", "completion_only_loss": False}),
    ("SFT", {"per_device_train_batch_size": 1, **TWO_MICRO_BATCHES}),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("model"))


def is_packed(handle, passes):
    return handle.off["packing"] is None and {rows for rows, _ in passes} == {1}


@pytest.mark.parametrize(("kind", "options"), RUNS, ids=str)
def test_losses_gradient_norms_and_metrics_match(model, tmp_path, kind, options):
    handle, passes = assert_same_training(lambda: trainer(kind, model, tmp_path, **options))
    assert is_packed(handle, passes)
    if kind in ("GRPO", "RLOO"):
        by_micro_batch = {"top_entropy_quantile", "entropy_coef"} & set(options)
        moved = options.get("loss_type") != "bnpo" and not by_micro_batch
        assert (handle.off["whole groups"] is None) == moved


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *product(["GRPO", "DPO"], ["gemma2", "qwen3_moe", "lfm2"]),
        ("RLOO", "gpt_oss"),
        ("KTO", "qwen3_next"),
        ("SFT", "nemotron_h"),
        ("DPO", "gemma4"),
        ("GRPO", "qwen3_5"),
    ],
)
def test_todays_models_match(tmp_path, kind, name):
    folder = todays_models.save(name, tmp_path / "model")
    options = TWO_MICRO_BATCHES | {"gradient_checkpointing": True}
    packed = is_packed(*assert_same_training(lambda: trainer(kind, folder, tmp_path, **options)))
    assert packed == (name not in todays_models.PLAIN)


@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_precomputed_references_follow_a_head_that_trl_gets_wrong(tmp_path, kind):
    """BERT has layers before its last linear one. An untrained policy has log-ratios of 0."""
    network = tiny.model("bert", is_decoder=True, use_cache=False)
    options = {"precompute_ref_log_probs": True, "eval_strategy": "steps", "max_steps": 1}
    subject = trainer(kind, tiny.saved(tmp_path / "model", network), tmp_path, **options)
    stock = subject.train_dataset
    with rlkern.patch(subject):
        assert subject.train_dataset[:] != stock[:]
        assert subject.evaluate()["eval_rewards/chosen"] == pytest.approx(0, abs=1e-5)
        subject.train()
    (first,) = [row for row in subject.state.log_history if "rewards/chosen" in row]
    assert first["rewards/chosen"] == pytest.approx(0, abs=1e-5) and subject.train_dataset is stock
    with pytest.raises(InputError, match="before it trains"):
        rlkern.patch(subject)


@pytest.mark.parametrize("kind", ["GRPO", "DPO"])
def test_lora_and_evaluation_match(model, tmp_path, kind):
    def make():
        extra = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
        options = {"eval_strategy": "steps", "eval_steps": 1, "gradient_checkpointing": True}
        return trainer(kind, model, tmp_path, extra=extra, **options)

    assert is_packed(*assert_same_training(make))


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_groups_run_their_prompt_once_and_dead_rows_have_no_backward(model, tmp_path, kind):
    options = {"beta": 0, "gradient_accumulation_steps": 4}
    handle, passes = assert_same_training(
        lambda: trainer(kind, model, tmp_path, half_dead, **options)
    )
    assert [name for name, reason in handle.off.items() if reason] == ["sampler"]
    # Two steps of two live groups. A group has a prompt of 7 at most, and 4 rows that run 7 more.
    assert len(passes) == 4 and max(tokens for _, tokens in passes) <= 7 + 4 * 7


def test_tool_output_and_a_samplers_logprobs_move_with_their_rows(model, tmp_path):
    def rollout(prompts, subject):
        rows = [
            [3 + (row * place) % 11 for place in range(2 + row % 5)] for row in range(len(prompts))
        ]
        return {
            "prompt_ids": subject._tokenizer(prompts)["input_ids"],
            "completion_ids": rows,
            "logprobs": [[-token / 4 for token in row] for row in rows],
            "env_mask": [[place != 1 for place in range(len(row))] for row in rows],
        }

    def make():
        subject = trainer("GRPO", model, tmp_path, off_policy_mask_threshold=0.5, **OFF_POLICY)
        subject.rollout_func = rollout
        return subject

    assert assert_same_training(make)[0].off["whole groups"] is None


def test_bench_step_times_stock_patched_and_rlkerns_trainer(model, tmp_path, capsys):
    rows = [{"question": f"a b {i % 5 + 1}", "answer": "sun rain " * i} for i in range(1, 10)]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    command = ["bench", "step", "--model", model, "--data", data, "--rows", "8", "--steps", "1"]
    main([*command, "--max-new-tokens", "4", "--providers", "trl,patched,rlkern", "--json"])
    results = json.loads(capsys.readouterr().out)["results"]
    assert list(results) == ["grpo", "dpo", "sft"]
    assert all(row["seconds"] > 0 for rows in results.values() for row in rows.values())
    assert "no " not in results["grpo"]["patched"]["patch"]
    assert len(table(results).splitlines()) == 1 + 3 * 4
    with pytest.raises(SystemExit, match="has 9 rows, and this step needs 17"):
        main([*command, "--rows", "16"])


def test_a_step_with_no_live_row_still_moves_the_optimiser(model, tmp_path):
    options = {"beta": 0, "max_steps": 4, "shuffle_dataset": False}
    _, passes = assert_same_training(lambda: trainer("GRPO", model, tmp_path, half_dead, **options))
    assert [tokens == 1 for _, tokens in passes] == [True, False, True, False]


def test_compiled_layers_match(model, tmp_path, monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr("rlkern.integrations.trl.packing.Compiler", lambda: Compiler(backend))
    make = partial(trainer, "DPO", model, tmp_path, gradient_checkpointing=True)
    handle, _ = assert_same_training(make, compile=True)
    assert handle.off["compiled layers"] is None and graphs


@pytest.mark.parametrize(
    ("kind", "changes", "options", "patch", "reason"),
    [
        ("DPO", {}, {}, {"pack": False}, "pack=False"),
        ("GRPO", {"attention_dropout": 0.5}, TWO_MICRO_BATCHES, {"sample": True}, "dropout"),
        ("SFT", {}, {"neftune_noise_alpha": 5.0}, {}, "NEFTune"),
    ],
)
def test_what_would_differ_runs_as_trl_gave_it(
    tmp_path, capsys, kind, changes, options, patch, reason
):
    folder = tiny.saved(tmp_path / "model", tiny.model(**changes))
    _, passes = assert_same_training(lambda: trainer(kind, folder, tmp_path, **options), **patch)
    assert min(rows for rows, _ in passes) > 1
    (line,) = (x for x in capsys.readouterr().out.splitlines() if x.startswith("rlkern"))
    assert line.startswith("rlkern: fused head on; no packing") and reason in line


def test_batches_that_are_not_plain_padded_text_run_as_given(model, tmp_path):
    subject, ids = trainer("SFT", model, tmp_path), torch.tensor([[3, 4, 5, 6], [3, 4, 7, 8]])
    whole = torch.ones_like(ids)
    batches = [
        {"attention_mask": torch.tensor([[1, 0, 1, 1], [1, 1, 1, 1]])},
        {"attention_mask": torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]])},  # it scores a first token
        {"attention_mask": whole, "position_ids": 2 * whole.cumsum(1)},
        {"position_ids": torch.tensor([[0, 1, 0, 1]] * 2)},
    ]

    def outputs():
        call = partial(subject.model, input_ids=ids, labels=ids, fused_lm_head=True)
        return [dict(call(**batch)) for batch in batches]

    expected = outputs()
    rlkern.patch(subject)
    torch.testing.assert_close(outputs(), expected)


def test_a_subclass_with_its_own_loss_keeps_its_micro_batches(model, tmp_path):
    subject = trainer("GRPO", model, tmp_path, beta=0)
    subject.__class__ = type("Custom", (type(subject),), {"_compute_loss": lambda *_: None})
    off = rlkern.patch(subject, sample=False).off
    assert off["packing"] is None
    assert "own _compute_loss" in off["whole groups"] == off["skipping of dead rows"]


def fused_call(model, **extra):
    ids = torch.tensor([[3, 4, 5, 6]])
    return model(input_ids=ids, labels=ids, fused_lm_head=True, **extra)


@pytest.mark.parametrize("fusable", [True, False])
def test_a_support_matches(model, tmp_path, fusable):
    subject, ids = trainer("GRPO", model, tmp_path), torch.tensor([[3, 4, 5, 6], [3, 4, 5, 7]])
    support = torch.stack([ids, torch.tensor([[-1, 9, 8, -1]] * 2)], 2)
    inputs = {"input_ids": ids, "labels": ids, "support_ids": support, "fused_lm_head": True}
    expected = subject.model(**inputs)
    if not fusable:
        subject.model.lm_head.register_forward_hook(lambda module, args, out: out + 1)
    with nullcontext() if fusable else pytest.warns(UserWarning, match="full logits"):
        rlkern.patch(subject, sample=False)
    for mask in (None, torch.ones_like(ids)):
        torch.testing.assert_close(
            dict(subject.model(**inputs, attention_mask=mask)), dict(expected)
        )


def test_undo_and_deep_copies(model, tmp_path):
    subject = trainer("GRPO", model, tmp_path)
    before = dict(vars(subject))
    stock, handle = subject.model.forward, rlkern.patch(subject)
    with pytest.raises(ValueError, match="already patched"):
        rlkern.patch(subject)
    other = copy.deepcopy(subject.model)
    other.lm_head.weight.data.zero_()
    assert fused_call(other).loss.item() == pytest.approx(math.log(16))
    assert not other(torch.tensor([[3]])).logits.any()
    handle.undo()
    assert subject.model.forward is stock and vars(subject).keys() == before.keys()
    rlkern.patch(subject).undo()


def test_undo_after_mixed_precision_training(model, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the config sets accelerate's precision
    subject = trainer("DPO", model, tmp_path, bf16=True)
    with rlkern.patch(subject):
        subject.train()
        patched = fused_call(subject.model)
    stock = fused_call(subject.model)
    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", None)
    with pytest.raises(AttributeError, match="apply"):  # TRL's own head is back
        fused_call(subject.model)
    torch.testing.assert_close(patched.log_probs, stock.log_probs, rtol=2**-6, atol=0)


def test_a_moved_seam_or_another_trainer_is_refused(model, tmp_path, monkeypatch):
    subject = trainer("KTO", model, tmp_path)
    with pytest.raises(TypeError, match="GRPOTrainer"):
        rlkern.patch(object())
    with pytest.raises(ValueError, match="t2t needs a GRPOTrainer"):
        rlkern.patch(subject, t2t=True)
    monkeypatch.delattr(trl.trainer.utils, "FusedCausalLMOutput")
    with pytest.raises(RuntimeError, match=r"written for TRL 1\.21"):
        rlkern.patch(subject)
