"""`Trainer`, `GRPO`, `DPO` and `SFT` from a script."""

import asyncio
import json
import math
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

import rlkern
from rlkern import DPO, GRPO, SFT, Trainer
from rlkern.options import InputError
from tests import tiny
from tests.trainer.common import QUICK, ROWS, SAMPLED, Script, fit, log, scripted, sunny


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def test_a_loaded_model_is_trained_in_place_and_twice(capsys):
    model = tiny.model()
    trainer = Trainer(model, tiny.tokenizer(), output_dir="run", **QUICK | {"max_steps": 6})
    summary = trainer.fit(SFT(datasets.Dataset.from_list(ROWS)))
    assert summary == json.loads(Path("run/summary.json").read_text())
    assert summary["after"]["loss"] < summary["before"]["loss"] - 0.5
    assert torch.equal(flat(model), flat(type(model).from_pretrained("run/model")))
    assert model.generate(torch.tensor([[8, 9]]), max_new_tokens=2).shape[1] > 2
    again = trainer.fit(SFT(ROWS))
    assert again["before"] == summary["after"] and Path("run/fit-2/summary.json").exists()
    said = capsys.readouterr().out
    for fact in ("model     LlamaForCausalLM", "device    cpu", "forward   packed", "folder    /"):
        assert fact in said


def test_a_named_model_goes_on_from_its_trained_folder(model):
    trainer = Trainer(model, **QUICK)
    first, second = trainer.fit(SFT(ROWS)), trainer.fit(SFT(ROWS))
    assert second["before"] == first["after"] != first["before"]
    assert len(list(Path("runs").iterdir())) == 2  # though they may start in one second


def test_stages_share_one_evaluation_and_none_trains_on_its_questions(capsys):
    shouted = [{"messages": [{"role": "user", "content": f" {row['prompt'].upper()}"}, {"role": "assistant", "content": "3"}]} for row in ROWS]  # fmt: skip
    sft, grpo = SFT(shouted), GRPO(ROWS, eval_data=ROWS[:10], eval_size=2, max_new_tokens=4)
    summary = fit(sft, DPO(ROWS), grpo, **QUICK).summary
    assert list(summary["intervals"]) == ["before", "after-sft", "after-dpo", "after"]
    assert [summary[part]["rows"] for part in ("sft_train", "dpo_train", "train")] == [15] * 3
    assert summary["held_out"]["rows"] == 2
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("dpo 2/2  accuracy ") and " margin " in line for line in lines)
    (last,) = [line for line in lines if line.startswith("grpo 2/2")]
    assert last.split()[2:7:2] == ["reward", "length", "cut"] and last.endswith("0:00:00 left")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GRPO(ROWS, max_step=1), "did you mean max_steps"),
        (lambda: GRPO(ROWS, lora_rank=1), "give it to Trainer"),
        (lambda: Trainer("none", lora_rnk=1).fit(SFT(ROWS)), "did you mean lora_rank"),
        (lambda: Trainer("none", beta=1).fit(SFT(ROWS)), "beta is not a setting"),
        (lambda: Trainer("none").fit(SFT(ROWS), SFT(ROWS)), "same name"),
        (lambda: Trainer("none").fit(GRPO()), "needs data"),
        (lambda: Trainer("none").fit(GRPO(ROWS, sunny, reward_weights=[1, 2])), "1 rewards but 2"),
        (lambda: Trainer("none").fit(GRPO(ROWS, loss_type="sapo", dual_clip=3)), "no effect"),
        (lambda: Trainer("none").fit(GRPO([{"prompt": "a", "images": ["x"]}], sunny)), "TRL"),
        (lambda: fit(GRPO(ROWS, lambda gold: [], **SAMPLED)), "takes 'gold', which is none of"),
    ],
)
def test_mistakes_are_named_before_any_work(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_rewards_are_called_as_trl_calls_them():
    seen = {}

    def first(prompts, completions, completion_ids, testCases, trainer_state, log_metric, **more):
        assert len(prompts) == len(testCases) and more["testcases"] == testCases
        assert testCases[0] == [{"in": 1}] and {"log_extra", "environments"} <= more.keys()
        assert all(
            len(text.split()) <= len(ids)
            for text, ids in zip(completions, completion_ids, strict=True)
        )
        seen[trainer_state.global_step] = trainer_state.max_steps
        log_metric("mine", 7)
        return torch.ones(len(prompts))

    async def second(completions):
        await asyncio.sleep(0)
        return [np.True_ if i % 2 else None for i in range(len(completions))]

    async def in_a_notebook():
        rows = [row | {"testCases": [{"in": 1}]} for row in ROWS]
        return fit(GRPO(rows, [first, second], reward_weights=[0.5, 2], **SAMPLED))

    trainer = asyncio.run(in_a_notebook())
    row = log(trainer)[0]
    assert (row["rewards/first/mean"], row["rewards/second/mean"], row["mine"]) == (1, 1, 7)
    assert row["reward"] == 0.5 + 2 / 2 and seen == {0: 2, 1: 2}
    assert trainer.summary["after"]["rewards/first"] == 1


def test_an_episode_with_no_reward_is_left_out_of_its_group():
    def only_b(completions):
        return [None if "a" in text else 5 for text in completions]

    trainer = scripted(lambda context, seed: "ab"[seed % 2] * (1 + seed % 3))
    trainer.fit(GRPO(ROWS, only_b, **SAMPLED))
    row = log(trainer)[0]
    assert 0 < row["completions/unscored_ratio"] < 1
    assert (row["reward"], row["grad_norm"]) == (5, 0)  # a 0 in its place would give an advantage


def test_a_failed_maths_check_is_no_wrong_answer(monkeypatch):
    monkeypatch.setattr(
        "rlkern.algorithms.rewards.math_verdicts", lambda texts, _: [None] * len(texts)
    )
    trainer = fit(GRPO(ROWS, ["math", sunny], **SAMPLED))
    assert (
        log(trainer)[0]["completions/unscored_ratio"] == trainer.summary["after"]["unscored"] == 1
    )
    assert trainer.summary["steps_without_signal"] == {"no completion got a reward": 2}


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "grpo", "epsilon_high": 0.3, "dual_clip": 2},
        {"loss_type": "dr_grpo", "importance_sampling_level": "sequence"},
        {"loss_type": "bnpo", "beta": 0.1, "use_bias_correction_kl": True},
        {"loss_type": "cispo", "entropy_coef": 0.1},
        {"loss_type": "sapo", "sapo_temperature_neg": 2},
    ],
)
def test_each_grpo_loss_is_that_of_one_whole_batch(options, monkeypatch):
    """One call with no normaliser is the oracle for a step that is cut into micro-batches."""
    settings = SAMPLED | options | {"updates_per_rollout": 2, "scale": "batch"}
    parts = log(fit(GRPO(ROWS, sunny, **settings), micro_batch_tokens=8))
    calls = []

    def whole(*arguments, normalizer, **given):
        calls.append(given)
        return rlkern.grpo_loss(*arguments, **given)

    monkeypatch.setattr("rlkern.algorithms.grpo.grpo_loss", whole)
    for row, expected in zip(parts, log(fit(GRPO(ROWS, sunny, **settings))), strict=True):
        for name in ("loss", "grad_norm", "entropy"):
            assert row[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-6)
    assert options.items() <= calls[0].items()
    assert [call["old_logprobs"] is None for call in calls] == [True, False]


def test_a_sampler_that_is_not_exact_gets_importance_weights(monkeypatch):
    def grad_norm(exact):
        monkeypatch.setattr(Script, "exact", exact, raising=False)
        trainer = scripted(lambda context, seed: "sun"[: seed % 4], max_grad_norm=9)
        trainer.model.lm_head.weight.data *= 1e-4  # so that every token has 1 / 259
        trainer.fit(GRPO(ROWS, sunny, **SAMPLED | {"max_steps": 1}))
        return log(trainer)[0]["grad_norm"]

    assert grad_norm(False) / grad_norm(True) == pytest.approx(math.exp(5) / 259, rel=1e-3)


def test_resampling_replaces_groups_with_equal_rewards():
    def tokens_trained(rounds):
        trainer = scripted(lambda context, seed: "xy"[seed % 2 if ">sun" in context else 0])
        is_y = lambda completions: [text == "y" for text in completions]  # noqa: E731
        trainer.fit(GRPO(ROWS, is_y, **SAMPLED | {"group_size": 8}, resample_rounds=rounds))
        return [row.get("num_tokens", 0) for row in log(trainer)]

    assert tokens_trained(40) == [2 * 8 * 2] * 2 != tokens_trained(0)


def test_a_stop_text_ends_a_completion():
    trainer = fit(GRPO(ROWS, sunny, stop=["sun", "rain"], **SAMPLED | {"max_new_tokens": 30}))
    texts = [row["completion"] for name in ("samples", "eval-after") for row in log(trainer, name)]
    assert any(text.endswith(("sun", "rain")) for text in texts)
    assert not any("sun " in text or "rain " in text for text in texts)


@pytest.mark.parametrize(
    ("options", "first_loss"),
    [
        ({"length_penalty": 0.5}, math.log1p(math.exp(-1))),  # the chosen reply is 2 tokens shorter
        ({"margin_column": "Gap", "weight_column": "w"}, 3 * math.log1p(math.exp(2))),
        ({"ld_alpha": 0.5, "length_normalize": True, "label_smoothing": 0.1}, math.log(2)),
        ({"loss_type": "hinge"}, 1),
    ],
)
def test_dpos_options(options, first_loss):
    rows = [row | {"Gap": 2, "w": "3"} for row in ROWS]
    first, *_, last = log(
        fit(DPO(rows, **QUICK | options | {"max_steps": 5}), micro_batch_tokens=9)
    )
    assert first["loss"] == pytest.approx(first_loss, abs=1e-4) and last["loss"] < first["loss"]


def test_lora_targets():
    trainer = fit(SFT(ROWS, **QUICK), lora_rank=2, lora_targets=["q_proj,v_proj"])
    before, after = tiny.model().state_dict(), trainer.model.state_dict()
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"q_proj", "v_proj"}


def test_a_script_resumes_and_a_finished_one_gives_its_model():
    stages = lambda reward=sunny: (SFT(ROWS, **QUICK), GRPO(ROWS, reward, **SAMPLED))  # noqa: E731
    first, again = (fit(*stages(), output_dir="run", resume=True) for _ in range(2))
    assert again.summary == first.summary and torch.equal(flat(again.model), flat(first.model))
    with pytest.raises(InputError, match=r"cannot change grpo\.rewards from \['sunny'\]"):
        fit(*stages("math"), output_dir="run", resume=True)
