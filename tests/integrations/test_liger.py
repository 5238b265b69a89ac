import inspect

import pytest
import torch
from liger_kernel import chunked_loss

from rlkern.integrations import liger
from tests.oracle import batch, scores

NAMES = ["LigerFusedLinearGRPOLoss", "LigerFusedLinearDPOLoss"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_signatures(name, method):
    ours, theirs = (
        inspect.signature(getattr(getattr(home, name), method)).parameters
        for home in (liger, chunked_loss)
    )
    assert [(p.name, p.default) for p in ours.values()] == [
        (p.name, p.default) for p in theirs.values()
    ]


def assert_same(name, settings, leaves, *args, **kwargs):
    results = []
    for home in (liger, chunked_loss):
        loss, extra = getattr(home, name)(compiled=False, **settings)(*args, **kwargs)
        results.append([loss, *extra, *torch.autograd.grad(loss * 2, leaves)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "loss_type": "grpo",
            "importance_sampling_level": "sequence",
            "use_bias_correction_kl": True,
        },
        {"loss_type": "bnpo", "delta": 1.5, "temperature": 0.7},
        {"loss_type": "dr_grpo", "max_completion_length": 9, "epsilon_high": 0.3, "beta": 0.0},
        {"loss_type": "cispo", "epsilon_high": 1.3},
        {"loss_type": "sapo", "sapo_temperature_neg": 2.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("reference", ["log-probs", "model"])
def test_grpo(settings, reference):
    hidden, weight, targets, mask = batch()
    bias, old = torch.randn(131, requires_grad=True), scores(hidden, weight, targets)[0].detach()
    given = {"bias": bias, "old_per_token_logps": old, "vllm_is_ratio": torch.rand(4, 7)}
    if reference == "model":
        given |= {
            "ref_input": hidden.detach() + 0.1,
            "ref_weight": weight.detach(),
            "ref_bias": bias.detach(),
        }
    else:
        given |= {"ref_per_token_logps": old - 0.2, "num_items_in_batch": 40}
    assert_same(
        NAMES[0],
        settings,
        [hidden, weight, bias],
        hidden,
        weight,
        targets,
        mask.float(),
        torch.randn(4),
        **given,
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_ref_model": False, "average_log_prob": True, "ignore_index": -1},
        {"compute_nll_loss": True, "alpha": 0.5, "loss_type": "hinge"},
        {"loss_type": "robust", "label_smoothing": 0.2},
        {"loss_type": "apo_zero", "beta": 0.5},
        {"loss_type": "apo_down", "average_log_prob": True},
    ],
    ids=str,
)
def test_dpo(settings):
    hidden, weight, targets, mask = batch()
    bias, labels = (
        torch.randn(131, requires_grad=True),
        targets.where(mask, settings.get("ignore_index", -100)),
    )
    assert_same(
        NAMES[1],
        settings,
        [hidden, weight, bias],
        weight,
        hidden,
        labels,
        bias,
        hidden.detach() + 0.1,
        weight.detach(),
    )


@pytest.mark.parametrize(
    ("name", "loss_type"),
    [(NAMES[0], "vespo"), (NAMES[0], "luspo"), (NAMES[1], "discopop"), (NAMES[1], "ipo")],
)
def test_unsupported_types_raise(name, loss_type):
    with pytest.raises(ValueError, match="loss_type"):
        getattr(liger, name)(loss_type=loss_type)
