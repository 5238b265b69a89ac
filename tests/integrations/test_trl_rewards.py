"""T2T shaping and rlkern's rewards in TRL, and the runs on two ranks."""

import json
import math

import pytest

import rlkern
from benchmarks.nli import random_deberta
from rlkern.integrations import trl_rewards
from rlkern.nli import NLIScorer
from tests import tiny
from tests.integrations.trl_runs import trainer
from tests.kernels.test_encoder import SMALL
from tests.ranks import on_two_ranks


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("model"))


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


def test_ddp_fsdp2_and_t2t_on_two_ranks(model, tmp_path):
    on_two_ranks("-m", "tests.integrations.trl_ranks", model, tmp_path)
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
