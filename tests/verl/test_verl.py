"""Against verl's own functions. verl pins transformers, so `make test-verl` has its own venv."""

import runpy
from importlib import import_module

import pytest
import torch

from tests.oracle import batch, with_grads
from tests.ranks import ROOT

verl = pytest.importorskip("verl")
MASK = (torch.arange(8) < torch.tensor([[2], [5], [4], [3], [6], [8]])).float()


def advantages(estimator, correct, mask=MASK, **config):
    import numpy as np
    from omegaconf import OmegaConf
    from verl.trainer.ppo.ray_trainer import compute_advantage

    rewards = torch.zeros_like(mask)
    rewards[:, 0] = torch.tensor(correct)
    data = verl.DataProto.from_dict(
        {"token_level_rewards": rewards, "response_mask": mask},
        {"uid": np.array(list("ababab"), dtype=object)},
    )
    by_std = config.get("norm_adv_by_std_in_grpo", True)
    return compute_advantage(
        data, estimator, norm_adv_by_std_in_grpo=by_std, config=OmegaConf.create(config)
    ).batch["advantages"]


@pytest.mark.parametrize("by_std", [True, False])
def test_the_entry_point_registers_t2t(by_std):
    """Group a has a pass rate of 2/3, and b of 1/3 since its last answer hit the budget."""
    shaped = [
        1 - 0.2 * 2 / 8 * 2 / 3,
        0.2 * 5 / 8 * 2 / 3,
        0.2 * 4 / 8 / 3,
        1 - 0.2 * 3 / 8 / 3,
        1 - 0.2 * 6 / 8 * 2 / 3,
        0,
    ]
    ours = advantages(
        "t2t", [1.0, 0, 0, 1, 1, 1], t2t={"max_length": 8}, norm_adv_by_std_in_grpo=by_std
    )
    # verl adds 1e-6 to the std, and rlkern 1e-4.
    torch.testing.assert_close(
        ours, advantages("grpo", shaped, norm_adv_by_std_in_grpo=by_std), rtol=3e-4, atol=1e-6
    )


def test_t2t_refuses_what_it_cannot_shape():
    with pytest.raises(ValueError, match="max_length"):
        advantages("t2t", [1.0] * 6)
    with pytest.raises(ValueError, match="0 or 1"):
        advantages("t2t", [0.5] * 6, t2t={"max_length": 8})


def test_the_head_matches_verls_and_replaces_it():
    from verl.utils.experimental import torch_functional

    from rlkern.integrations.verl import FusedLinearForPPO

    import_module("rlkern.integrations.verl_head")
    assert torch_functional.FusedLinearForPPO is FusedLinearForPPO
    hidden, weight, targets, _ = batch()
    ours, theirs = (
        with_grads(torch.stack(head(hidden, weight, targets, 0.7)).square().sum(), [hidden, weight])
        for head in (FusedLinearForPPO(), torch_functional.FusedLinearForPPOFunction.apply)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)


def test_verl_loads_the_reward():
    from omegaconf import OmegaConf
    from verl.trainer.ppo.reward import get_custom_reward_fn

    chosen = {"path": "pkg://rlkern.integrations.verl", "name": "compute_score"}
    score = get_custom_reward_fn(OmegaConf.create({"reward": {"custom_reward_function": chosen}}))
    cases = [
        ("It is 1/2", "0.5"),
        ("7", "8"),
        ("<think>.</think><answer>Rome</answer>", {"target": ["rome"]}),
    ]
    assert [
        score(data_source="any", solution_str=s, ground_truth=g, extra_info={}) for s, g in cases
    ] == [1, 0, 1]


def test_the_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples/verl_step.py"))
    assert "loss" in capsys.readouterr().out
