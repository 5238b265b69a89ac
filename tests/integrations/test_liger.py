import dataclasses
import functools
import inspect

import pytest
import torch
from liger_kernel import chunked_loss, transformers
from torch.utils._pytree import tree_leaves, tree_map_only

from rlkern.integrations import liger
from tests.oracle import assert_near, batch, doubles, scores, with_grads

NAMES = ["LigerFusedLinearGRPOLoss", "LigerFusedLinearDPOLoss"]


def ligers(name):
    return getattr(chunked_loss, name, None) or getattr(transformers, name)


def test_every_fused_linear_loss_is_here():
    names = {*dir(chunked_loss), *transformers.__all__}
    assert {name for name in names if name.startswith("LigerFusedLinear")} <= set(liger.__all__)


@pytest.mark.parametrize("name", liger.__all__[1:])
@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_signatures(name, method):
    ours, theirs = (
        inspect.signature(getattr(module, method)).parameters
        for module in (getattr(liger, name), ligers(name))
    )
    assert [(p.name, p.default) for p in ours.values()] == [
        (p.name, p.default) for p in theirs.values()
    ]


def results(module, settings, leaves, args, kwargs):
    """Every tensor that the module returns, and the gradients."""
    eager = {"compiled": False} if "compiled" in inspect.signature(module).parameters else {}
    out = module(**settings, **eager)(*args, **kwargs)
    out = tuple(vars(out).values()) if dataclasses.is_dataclass(out) else out
    found = [tensor for tensor in tree_leaves(out) if tensor is not None]
    upstream = 2 + torch.arange(found[0].numel()).view(found[0].shape)
    return [*found, *torch.autograd.grad((found[0] * upstream).sum(), leaves)]


def assert_same(name, settings, leaves, *args, **kwargs):
    """As Liger's in float32, and as the same call in float64, which runs no kernel of ours."""
    ours = results(getattr(liger, name), settings, leaves, args, kwargs)
    with pytest.MonkeyPatch.context() as patch:  # so that it takes several chunks too
        patch.setattr("rlkern.head.arguments._default_budget", lambda *_: 15 * 8 * 208)
        wide = tree_map_only(torch.Tensor, functools.cache(widened), (leaves, args, kwargs))
        exact = results(getattr(liger, name), settings, *wide)
    theirs = results(ligers(name), settings, leaves, args, kwargs)
    for other in (exact, theirs):
        torch.testing.assert_close(ours, other, rtol=1e-4, atol=1e-5, check_dtype=False)


def widened(tensor):
    wide = tensor.detach().double() if tensor.is_floating_point() else tensor
    return wide.requires_grad_(tensor.requires_grad)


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
        {"loss_type": "vespo", "vespo_k_neg": 1.5, "use_bias_correction_kl": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("reference", ["log-probs", "model"])
def test_grpo(settings, reference):
    hidden, weight, targets, mask = batch()
    bias, old = torch.randn(131, requires_grad=True), scores(hidden, weight, targets)[0].detach()
    given = {"bias": bias, "old_per_token_logps": old, "vllm_is_ratio": torch.rand(4, 7)}
    if settings.get("loss_type") == "vespo":
        given["vllm_is_ratio"] = (0.8 + given["vllm_is_ratio"] * 0.4).where(mask, 1)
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
        {"loss_type": "exo_pair", "label_smoothing": 0.01},
        {"loss_type": "nca_pair"},
        {"loss_type": "bco_pair"},
        {"loss_type": "sppo_hard", "beta": 0.5},
        {"loss_type": "discopop", "discopop_tau": 0.2},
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


@pytest.mark.parametrize(("level", "padded"), [("sequence", True), ("token", False)])
def test_luspo(level, padded):
    hidden, weight, targets, mask = batch()
    old = scores(hidden, weight, targets)[0].detach() + torch.randn(4, 7) * 0.3
    settings = {
        "loss_type": "luspo",
        "importance_sampling_level": level,
        "beta": 0.1 * (not padded),
    }
    given = (
        hidden,
        weight,
        targets,
        (mask | (not padded)).float(),
        torch.randn(4),
        None,
        old - 0.2,
    )
    assert_same(NAMES[0], settings, [hidden, weight], *given, old)


def labelled(flat=False):
    hidden, weight, targets, mask = batch()
    labels, bias = targets.where(mask, -100), torch.randn(131, requires_grad=True)
    if flat:
        hidden, labels = hidden.detach().flatten(0, 1).requires_grad_(), labels.flatten()
    return hidden, weight, bias, labels


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CPO", {}),
        ("CPO", {"label_smoothing": 0.1, "average_log_prob": True, "compute_nll_loss": False}),
        ("SimPO", {}),
        ("SimPO", {"gamma": 0.2, "alpha": 0.3, "label_smoothing": 0.1, "beta": 2.0}),
        ("ORPO", {}),
        ("ORPO", {"beta": 0.7, "compute_nll_loss": False}),
    ],
    ids=str,
)
def test_reference_free_pairs(name, settings):
    *leaves, labels = hidden, weight, bias, _ = labelled()
    assert_same(f"LigerFusedLinear{name}Loss", settings, leaves, weight, hidden, labels, bias)


@pytest.mark.parametrize("agrees", [True, False])
def test_orpo_with_labels_of_its_own_for_the_nll(agrees):
    *leaves, labels = hidden, weight, bias, _ = labelled()
    others = labels.where((labels >= 0) & agrees, 7)
    others[:, 0] = -100
    assert_same("LigerFusedLinearORPOLoss", {}, leaves, weight, hidden, labels, bias, others)


@pytest.mark.parametrize("settings", [{}, {"use_ref_model": True, "average_log_prob": True}])
def test_kto(settings):
    *leaves, labels = hidden, weight, bias, _ = labelled()
    liked, ref = torch.tensor([True, False, False, True]), (hidden.detach() + 0.1, weight.detach())
    kl = torch.tensor([0.3]) if settings else None
    given = (hidden, weight, labels, bias, liked, *ref)
    assert_same("LigerFusedLinearKTOLoss", settings, leaves, *given, kl=kl)


@pytest.mark.parametrize("name", ["JSD", "CosineSimilarity"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weight_hard_loss": 0.0, "beta": 0.2, "temperature": 2.0},
        {"beta": 1.0, "temperature": 2.0, "return_soft_hard_loss": True},
    ],
    ids=str,
)
def test_hard_and_soft(name, settings):
    *leaves, labels = hidden, weight, bias, _ = labelled(flat=True)
    given = (
        hidden,
        weight,
        torch.randn(28, 8),
        torch.randn(131, 8),
        labels,
        bias,
        torch.randn(131),
    )
    assert_same(f"LigerFusedLinear{name}Loss", settings, leaves, *given)


# Liger has only Triton kernels for the losses below. Those that its interpreter cannot run (a
# softcap, JSD and KL) are compared with another module or with PyTorch.
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="the tensors are on the CPU")
REPORTS = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
WEIGHTS = torch.linspace(0.5, 3, 131)


@interpreted
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"reduction": "sum", "use_token_scaling": True, **REPORTS},
        {"reduction": "none", "ce_weight": WEIGHTS, **REPORTS},
        {"ce_weight": WEIGHTS, "label_smoothing": 0.1, "lse_square_scale": 0.01, **REPORTS},
        {"reduction": "none", "lse_square_scale": 0.01, "use_token_scaling": True, **REPORTS},
    ],
)
def test_cross_entropy(settings):
    *leaves, labels = hidden, weight, bias, _ = labelled(flat=True)
    labels[:5] = (hidden @ weight.T + bias).argmax(1)[:5]
    assert_same("LigerFusedLinearCrossEntropyLoss", settings, leaves, weight, hidden, labels, bias)


def test_cross_entropy_with_a_softcap():
    hidden, weight, bias, labels = labelled(flat=True)
    exact = doubles(hidden, weight)
    for smoothing in (0.0, 0.1):
        module = liger.LigerFusedLinearCrossEntropyLoss(softcap=4.0, label_smoothing=smoothing)
        logits = 4 * torch.tanh((exact[0] @ exact[1].T + bias) / 4)
        truth = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)
        ours = with_grads(module(weight, hidden, labels, bias), [hidden, weight])
        assert_near(ours, with_grads(truth, exact), 1e-5)


def test_jsd():
    hidden, weight, _, labels = labelled(flat=True)
    given = (hidden, weight, torch.randn(28, 8), torch.randn(131, 8), labels)
    ours = liger.LigerFusedLinearJSD(0.3, temperature=2.0)(*given)
    theirs = chunked_loss.LigerFusedLinearJSDLoss(0, 1, 0.3, temperature=2.0, compiled=False)(
        *given
    )
    torch.testing.assert_close(with_grads(ours, given[:2]), with_grads(theirs, given[:2]))


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum"])
def test_kl_to_given_probabilities(reduction):
    hidden, weight, _, labels = labelled(flat=True)
    probs, exact = (
        torch.randn(28, 131).softmax(1) * (torch.arange(131) > 3),
        doubles(hidden, weight),
    )
    ours = liger.LigerFusedLinearKLDivLoss(reduction, temperature=2.0)(
        hidden, weight, probs, labels
    )
    logprobs, kept = (exact[0] @ exact[1].T / 2).log_softmax(1), labels >= 0
    truth = torch.nn.functional.kl_div(logprobs[kept], probs[kept].double(), reduction=reduction)
    assert_near(with_grads(ours, [hidden, weight]), with_grads(truth, exact), 1e-5)


@interpreted
@pytest.mark.parametrize(
    "rule", [None, {"high": 1.1, "outside": "clamp"}, {"low": 0.8, "high": 1.2, "sign": "ppo"}]
)
def test_score_centering(rule):
    from liger_kernel.ops import ISCorrection

    hidden, weight, targets, mask = batch(2, 5)
    sampler = (hidden @ weight.T + torch.randn(2, 5, 131) * 0.3).detach().log_softmax(-1)
    sampled, top = sampler.gather(-1, targets[..., None])[..., 0], sampler.topk(4)
    given = (hidden, weight, targets, mask, torch.tensor([1.0, -2.0]), sampled, *top[::-1])
    settings = {"correction": rule and ISCorrection(**rule)}
    assert liger.ISCorrection()._asdict() == ISCorrection()._asdict()
    assert_same("LigerFusedLinearScoreCenteringLoss", settings, given[:2], *given)


def test_rows_that_are_not_read_on_a_gpu_add_nothing(monkeypatch):
    """There, [N, H] input keeps its ignored rows, whatever they hold."""
    *leaves, labels = hidden, weight, bias, _ = labelled(flat=True)
    taught = torch.randn(28, 8)
    hidden.data[labels < 0] = taught[labels < 0] = torch.nan
    given = (hidden, weight, taught, torch.randn(131, 8), labels, bias)
    expected = results(liger.LigerFusedLinearCosineSimilarityLoss, {}, leaves, given, {})
    monkeypatch.setattr("rlkern.head.chunks.can_read", lambda tensor: False)
    found = results(liger.LigerFusedLinearCosineSimilarityLoss, {}, leaves, given, {})
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("name", "loss_type"), [(NAMES[0], "ppo"), (NAMES[1], "ipo")])
def test_unsupported_types_raise(name, loss_type):
    with pytest.raises(ValueError, match="loss_type"):
        getattr(liger, name)(loss_type=loss_type)
