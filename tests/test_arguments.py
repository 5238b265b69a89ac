"""Bad input gets an error that names the argument."""

import math

import pytest
import torch

import rlkern
from tests.oracle import batch

SHARED = [
    ("hidden", [[1.0]]),
    ("hidden", torch.zeros(16)),
    ("hidden", torch.zeros(4, 7, 16, dtype=torch.long)),
    ("weight", torch.zeros(16, 131)),
    ("weight", torch.zeros(0, 16)),
    ("weight", torch.zeros(131, 16, dtype=torch.bfloat16)),
    ("weight", torch.zeros(131, 16, device="meta")),
    ("targets", torch.zeros(4, 6, dtype=torch.long)),
    ("targets", torch.zeros(4, 7)),
    ("mask", torch.ones(7, dtype=torch.bool)),
    ("mask", torch.full((4, 7), 0.5)),
    ("bias", torch.zeros(130)),
    ("bias", torch.zeros(131, dtype=torch.float64)),
    ("support", torch.zeros(4, 7, dtype=torch.long)),
    ("support", torch.zeros(4, 7, 2)),
    ("temperature", 0),
    ("temperature", math.nan),
    ("temperature", torch.ones(4)),
    ("logit_scale", -1),
    ("softcap", 0),
    ("memory_budget", 0),
    ("memory_budget", "1GB"),
    ("backend", "fast"),
    ("backend", "cuda"),
    ("normalizer", -1),
    ("normalizer", torch.ones(2)),
    ("normalizer", torch.tensor(-1.0)),
    ("loss_type", "ppo"),
    ("beta", -0.1),
    ("weights", torch.ones(3)),
    ("ref_logprobs", torch.zeros(4, 6)),
]


def arguments(**extra):
    return dict(zip(("hidden", "weight", "targets", "mask"), batch(), strict=True)) | extra


@pytest.mark.parametrize(("name", "value"), SHARED)
@pytest.mark.parametrize(
    ("loss", "required"), [(rlkern.grpo_loss, "advantages"), (rlkern.dpo_loss, "ref_logprobs")]
)
def test_shared_arguments(loss, required, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        loss(**arguments(**{required: torch.ones(4), name: value}))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("advantages", {"advantages": torch.ones(7)}),
        ("advantages", {"advantages": None}),
        ("old_logprobs", {"old_logprobs": torch.ones(4)}),
        ("ref_logprobs", {"beta": 0.1}),
        ("max_length", {"loss_type": "dr_grpo"}),
        ("max_length", {"max_length": 5}),
        ("dual_clip", {"dual_clip": 0.5}),
        ("dual_clip", {"dual_clip": 3, "loss_type": "cispo"}),
        ("epsilon", {"epsilon": 0.3, "loss_type": "sapo"}),
        ("sapo_temperature", {"sapo_temperature_pos": 2.0}),
        ("importance_sampling_level", {"importance_sampling_level": "word"}),
    ],
)
def test_grpo_options(name, options):
    with pytest.raises((TypeError, ValueError), match=name):
        rlkern.grpo_loss(**arguments(advantages=torch.ones(4)) | options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ld_alpha", {"ld_alpha": 0.5}),
        ("label_smoothing", {"label_smoothing": 0.1, "loss_type": "hinge"}),
        ("label_smoothing", {"label_smoothing": 0.5}),
        ("margins", {"margins": torch.ones(2), "loss_type": "apo_zero"}),
        ("margins", {"margins": torch.ones(4)}),
    ],
)
def test_dpo_options(name, options):
    with pytest.raises(ValueError, match=name):
        rlkern.dpo_loss(**arguments(ref_logprobs=torch.ones(4)) | options)


def test_losses_that_need_rows_or_pairs():
    hidden, weight, targets, mask = batch()
    for options in ({"loss_type": "grpo"}, {"importance_sampling_level": "sequence"}):
        with pytest.raises(ValueError, match=r"\[B, L, H\]"):
            rlkern.grpo_loss(hidden[0], weight, targets[0], mask[0], torch.ones(7), **options)
    with pytest.raises(ValueError, match="3 rows"):
        rlkern.dpo_loss(hidden[:3], weight, targets[:3], mask[:3], torch.ones(3))
    with pytest.raises(ValueError, match="objective's result"):
        rlkern.fused_loss(lambda logprobs: logprobs, hidden, weight, targets, mask)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("correct", [0.5, 1]),
        ("correct", [[1, 0]]),
        ("correct", [None, 1]),
        ("lengths", [3]),
        ("lengths", [3, -1]),
        ("group_ids", torch.zeros(2)),
        ("group_ids", [torch.tensor(0), torch.tensor(0)]),
        ("finished", [2, 0]),
        ("alpha", 0.5),
        ("min_length", 8),
        ("max_length", 2.5),
        ("scale", "std"),
    ],
)
def test_advantage_arguments(name, value):
    good = {"correct": [1, 0], "lengths": [3, 4], "group_ids": [0, 0], "max_length": 8}
    with pytest.raises((TypeError, ValueError), match=name):
        rlkern.t2t_advantages(**good | {name: value})


def test_a_reward_that_is_not_finite():
    with pytest.raises(ValueError, match=r"rewards\[1\] is nan"):
        rlkern.group_advantages([1.0, math.nan], [0, 0])


def test_modules_check_their_settings_at_once():
    with pytest.raises(TypeError, match="betta"):
        rlkern.GRPOLoss(betta=0.1)
    with pytest.raises(ValueError, match="loss_type"):
        rlkern.DPOLoss(loss_type="dapo")
