import copy
import json
import math
import os

import peft
import pytest
import torch
import trl.trainer.utils

import rlkern
from benchmarks.nli import random_deberta
from rlkern.integrations import trl_rewards
from rlkern.nli import NLIScorer
from tests import tiny
from tests.integrations.trl_runs import trainer
from tests.kernels.test_encoder import SMALL
from tests.ranks import on_two_ranks

pytestmark = pytest.mark.filterwarnings("error:rlkern uses the full logits")
OFF_POLICY = {"num_iterations": 2, "epsilon": 0.01}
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
    ("GRPO", {"cast_lm_head_to_fp32": True, "entropy_coef": 0.1}),
    ("RLOO", OFF_POLICY),
    *(("DPO", {"loss_type": [kind], "label_smoothing": 0.1}) for kind in DPO_TYPES.split()),
    ("DPO", {"use_weighting": True, "ld_alpha": 0.5}),
    ("DPO", {"precompute_ref_log_probs": True}),
    ("KTO", {"loss_type": "kto"}),
    ("KTO", {"loss_type": "apo_zero_unpaired"}),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("model"))


def logs(subject):
    # Off the reference from the first step, or rounding would decide its tied accuracies.
    subject.model.get_input_embeddings().weight.data.add_(0.01)
    subject.train()
    rows = [row for row in subject.state.log_history if "loss" in row]
    return [{name: value for name, value in row.items() if "time" not in name} for row in rows]


def assert_same_training(monkeypatch, make):
    torch.manual_seed(0)
    expected = logs(make())
    torch.manual_seed(0)
    rlkern.patch(patched := make())
    monkeypatch.setattr(
        trl.trainer.utils, "_ChunkedLogProbFunction", None
    )  # TRL's head must not run
    assert logs(patched) == [
        pytest.approx(row, rel=1e-4, abs=1e-5, nan_ok=True) for row in expected
    ]
    assert len(expected) == 2 and expected[0]["grad_norm"] > 0


@pytest.mark.parametrize(("kind", "options"), RUNS, ids=str)
def test_losses_gradient_norms_and_metrics_match(model, tmp_path, monkeypatch, kind, options):
    assert_same_training(monkeypatch, lambda: trainer(kind, model, tmp_path, **options))


@pytest.mark.parametrize("kind", ["GRPO", "DPO"])
@pytest.mark.parametrize("variant", ["softcap", "experts", "lora"])
def test_other_models_match(tmp_path, monkeypatch, kind, variant):
    changes = {
        "softcap": {"kind": "gemma2", "final_logit_softcapping": 2.0},
        "experts": {"kind": "mixtral", "num_local_experts": 4},
    }
    name = tiny.saved(tmp_path / "model", tiny.model(**changes.get(variant, {})))
    adapter = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")} if variant == "lora" else {}
    assert_same_training(monkeypatch, lambda: trainer(kind, name, tmp_path, **adapter))


def fused_call(model, **extra):
    ids = torch.tensor([[3, 4, 5, 6]])
    return model(input_ids=ids, labels=ids, fused_lm_head=True, **extra)


@pytest.mark.parametrize("fusable", [True, False])
def test_a_support_matches(model, tmp_path, fusable):
    subject, support = (
        trainer("GRPO", model, tmp_path),
        torch.tensor([[[3, -1], [4, 9], [8, 5], [6, -1]]]),
    )
    expected = fused_call(subject.model, support_ids=support)
    rlkern.patch(subject)
    if not fusable:
        subject.model.lm_head.register_forward_hook(lambda module, args, out: out + 1)
        with pytest.warns(UserWarning, match="full logits"):
            fused_call(subject.model)
    torch.testing.assert_close(dict(fused_call(subject.model, support_ids=support)), dict(expected))


def test_undo_and_deep_copies(model, tmp_path):
    subject = trainer("DPO", model, tmp_path)
    stock, handle = subject.model.forward, rlkern.patch(subject)
    with pytest.raises(ValueError, match="already patched"):
        rlkern.patch(subject)
    other = copy.deepcopy(subject.model)
    other.lm_head.weight.data.zero_()
    assert fused_call(other).loss.item() == pytest.approx(math.log(16))
    assert not other(torch.tensor([[3]])).logits.any()
    handle.undo()
    assert subject.model.forward is stock
    rlkern.patch(subject).undo()


def test_undo_after_mixed_precision_training(model, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the config sets accelerate's precision
    subject = trainer("DPO", model, tmp_path, bf16=True)
    with rlkern.patch(subject):
        subject.train()
        patched = fused_call(subject.model)
    stock = fused_call(subject.model)
    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", None)
    with pytest.raises(AttributeError, match="apply"):  # TRL's subject head is back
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


def test_t2t_refuses_a_reward_that_is_not_binary(model, tmp_path):
    rlkern.patch(subject := trainer("GRPO", model, tmp_path), t2t=True)
    with pytest.raises(ValueError, match="'words' to be 0, 1 or None"):
        subject.train()


# Each row: its ids, 0 for tool output, the reward, the model's tokens and whether it finished.
# The budget is 8 tokens, 2 is the end token and 0 is padding.
EPISODES = {
    "stop strings": [
        ([5, 6], None, 1, 2, True),
        ([5, 6, 7, 0, 0, 0, 0, 0], None, 1, 3, True),
        ([6] * 5, None, 0, 5, True),
        ([5] * 8, None, 1, 8, False),
    ],
    "tool output": [
        ([5, 6, 6, 6, 6, 6, 7, 2], [1, 0, 0, 0, 0, 0, 1, 1], 1, 3, True),
        ([5, *[6] * 20, 7], [1, *[0] * 20, 1], 1, 2, True),
        ([6, 6, 7, 7], [1, 1, 0, 0], 0, 2, True),
        ([5, 6, 6, 6, 6, 6, 7, 7], [1, 0, 0, 0, 0, 0, 1, 1], 1, 3, False),
    ],
}


@pytest.mark.parametrize("rows", EPISODES.values(), ids=EPISODES)
def test_t2t_counts_the_models_tokens_however_it_stopped(model, tmp_path, rows):
    ids, masks, raw, *_ = map(list, zip(*rows, strict=True))
    grpo = trainer("GRPO", model, tmp_path, lambda **_: raw, max_steps=1)
    grpo._tokenizer.pad_token = "<pad>"
    output = {"prompt_ids": [[8]] * 4, "completion_ids": ids, "logprobs": None}
    grpo.rollout_func = lambda *_: output | ({"env_mask": masks} if masks[0] else {})
    rlkern.patch(grpo, t2t=True)
    grpo.train()
    expected = [
        finished * (1 - 0.2 * length / 8 * 0.5 if right else 0.2 * length / 8 * 0.5)
        for _, _, right, length, finished in rows
    ]
    assert list(grpo._logs["rewards"]["<lambda>"]) == pytest.approx(expected)


def test_t2t_with_a_group_across_two_ranks(model, tmp_path):
    on_two_ranks("-m", "tests.integrations.trl_runs", model, tmp_path)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    for a, b in zip(first, second, strict=True):
        rows = list(zip(a["raw"] + b["raw"], a["ids"] + b["ids"], strict=True))
        right = [raw * (ids[-1] == 2) for raw, ids in rows if raw is not None]
        rate, expected = sum(right) / len(right), []
        for raw, ids in rows:
            shaped = 1 - 0.3 * len(ids) / 8 * rate if raw else 0.3 * len(ids) / 8 * (1 - rate)
            expected.append(math.nan if raw is None else shaped * (ids[-1] == 2))
        assert a["shaped"] == pytest.approx(expected, nan_ok=True) == b["shaped"]
    assert any(0 < value < 1 for step in first for value in step["shaped"])


def test_rewards_in_trls_signature(tmp_path):
    chat = [{"role": "assistant", "content": "It is 3."}, {"role": "tool", "content": " 4"}]
    assert trl_rewards.math_reward(
        prompts=[""] * 3, completions=["4", chat, "3"], answer=["3", 3, None]
    ) == [0, 1, None]
    assert trl_rewards.search_reward(
        completions=["<answer>Rome</answer>"], golden_answers=[["rome"]]
    ) == [0.8]
    with pytest.raises(ValueError, match="column named 'answer'"):
        trl_rewards.math_reward(completions=["4"], label=["4"])
    name, row = (
        random_deberta(str(tmp_path), **SMALL),
        {"prompts": ["q"], "completions": ["w1 w2"], "answer": ["w3"]},
    )
    nli = NLIScorer(name).entailment(["w1 w2"], ["w3"]).item()
    assert trl_rewards.NLIReward(name)(**row) == [pytest.approx(nli)]
    hybrid = trl_rewards.HybridReward(nli_model=name, verifier=lambda questions, texts: [4.0])
    assert hybrid(**row) == [pytest.approx(nli / 2 + 0.375)]
