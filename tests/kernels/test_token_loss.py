"""The route with Triton's token kernels: its launches, and its results against float64."""

import pytest
import torch

import rlkern
from benchmarks.launches import loss_launches
from rlkern.kernels.head import routes
from tests import oracle
from tests.kernels import test_grpo, test_schedule
from tests.kernels.conftest import GPU
from tests.oracle import assert_near, batch, budget, doubles, with_grads

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def backend(monkeypatch, triton_device):
    """As if the tuner had passed the token kernels. C++ rows spare the interpreter's time."""
    route = routes.Route("triton" if GPU else "cpu", tokens=True)
    monkeypatch.setattr(routes, "choose", lambda *_: route)
    return "auto"


# What holds on every back end must hold on this route.
test_metrics = test_grpo.test_metrics
test_normalizer_spans_micro_batches = test_grpo.test_normalizer_spans_micro_batches
test_everything_masked = test_grpo.test_everything_masked
test_activation_checkpointing = test_schedule.test_activation_checkpointing


@pytest.mark.skipif(GPU, reason="it counts in the interpreter")
@pytest.mark.parametrize("loss", ["grpo", "sft"])
@pytest.mark.parametrize("counted", [False, True])
def test_launches_of_one_chunk(loss, counted):
    """Nine, then the one read or assertion, and the 1 that `backward()` starts from."""
    launches = loss_launches(loss, tokens=True, counted=counted)
    assert launches.total() == 11, launches
    assert (launches["mm"], launches["read"]) == (3, not counted)


@pytest.mark.skipif(GPU, reason="it counts in the interpreter")
def test_options_add_no_launch():
    given = dict.fromkeys(("old_logprobs", "ref_logprobs", "weights"), torch.zeros(2, 3))
    options = {"beta": 0.1, "loss_type": "grpo", "normalizer": torch.ones(1).sum(), "softcap": 9.0}
    assert loss_launches("grpo", tokens=True, normalizer=7, skip_zero_advantage=True).total() == 11
    assert loss_launches("grpo", tokens=True, **given, **options).total() == 11
    assert loss_launches("grpo", tokens=True, counted=True, autocast=True).total() == 12  # W's cast


@pytest.mark.parametrize(
    ("options", "rows", "frozen", "per_token"),
    [
        ({}, 100, False, False),
        ({"epsilon": 0.1, "epsilon_high": 0.28, "beta": 0.3}, 4, False, True),
        ({"dual_clip": 1.5, "normalizer": 50}, 100, True, True),
        ({"loss_type": "grpo"}, 3, False, False),
        ({"loss_type": "grpo", "normalizer": torch.tensor(9)}, 4, True, False),
        ({"loss_type": "dr_grpo", "max_length": 12}, 100, False, True),
        ({"skip_zero_advantage": True}, 4, False, False),
        ({"skip_zero_advantage": True}, 100, False, True),
        ({"loss_type": "cispo"}, 4, False, False),
        ({"entropy_coef": 0.2}, 100, False, False),
    ],
    ids=str,
)
def test_grpo_matches_float64(options, rows, frozen, per_token):
    """With NaN where nothing is scored, a row with no advantage, and a second, scaled backward."""
    hidden, weight, targets, mask = batch(3, 4)
    exact, count = doubles(hidden, weight), 1 if frozen else 2
    advantages = torch.randn(3, 4) if per_token else torch.randn(3)
    advantages[1] = 0
    tensors = {**test_grpo.off_policy(hidden, weight, targets), "weights": torch.rand(3, 4) * 2}
    holed = {name: tensor.where(mask, torch.nan) for name, tensor in tensors.items()}
    states = hidden.detach().where(mask[..., None], torch.nan).requires_grad_()
    leaves, limit = [states, weight.requires_grad_(not frozen)], budget(rows, weight)
    ours = rlkern.grpo_loss(
        *leaves, targets, mask, advantages, **holed, **options, memory_budget=limit
    )
    logprobs, entropy = oracle.scores(*exact, targets, mask)
    theirs = oracle.grpo(logprobs, entropy, mask, advantages.double(), **tensors, **options)
    for scale in (0.25, -3):
        found = with_grads(ours.loss * scale, leaves[:count])
        assert_near(found, with_grads(theirs * scale, exact[:count]))
    if options.get("skip_zero_advantage"):
        mask[1] = False
    assert_near([ours.logprobs, ours.metrics["entropy"]], [logprobs * mask, entropy[mask].mean()])
    assert ours.metrics["num_tokens"] == mask.sum()
    assert not any(tensor.requires_grad for tensor in (ours.logprobs, *ours.metrics.values()))


@pytest.mark.parametrize("form", ["packed", "counted", "autocast"])
@pytest.mark.parametrize("rows", [4, 100])
def test_sft_matches_float64_with_no_read(form, rows, monkeypatch, narrow_matmuls):
    hidden, weight, targets, mask = batch(2, 5, width=1032, vocab=33)  # wider than a block
    leaves = [hidden, weight.detach().T.contiguous().T.requires_grad_(), torch.randn(33)]
    head = {"softcap": 5.0, "temperature": 0.7}
    given = (hidden, leaves[1], targets, mask.float())
    options = {"bias": leaves[2].requires_grad_(), "num_tokens": int(mask.sum()), **head}
    if form == "packed":
        given = (hidden.flatten(0, 1), leaves[1], targets.where(mask, -100).flatten(), None)
        del options["num_tokens"]
    monkeypatch.setattr("rlkern.head.token_loss.can_read", lambda tensor: False)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    with torch.autocast(hidden.device.type, torch.bfloat16, form == "autocast"):
        out = rlkern.sft_loss(*given, memory_budget=budget(rows, weight), **options)
    exact = doubles(*leaves)
    logprobs = oracle.scores(*exact[:2], targets, mask, exact[2], **head)[0]
    assert_near(
        [out.logprobs.view(2, 5), *with_grads(out.loss, leaves)],
        [logprobs, *with_grads(-logprobs.sum() / mask.sum(), exact)],
        2**-6 if form == "autocast" else 1e-4,
    )
    assert sorted(out.metrics) == ["entropy", "num_tokens"]


def test_a_batch_of_several_blocks(monkeypatch):
    """Only the two kernels of one program see this many tokens, so the others stay PyTorch's."""
    monkeypatch.setattr("rlkern.kernels.head.import_module", lambda name: None)
    hidden, weight, targets, mask = batch(5, 523, 4, 7)
    advantages, exact = torch.tensor([1.0, 0, -2, 0, 3]), doubles(hidden, weight)
    ours = rlkern.grpo_loss(hidden, weight, targets, mask, advantages, loss_type="grpo")
    logprobs, entropy = oracle.scores(*exact, targets, mask)
    theirs = oracle.grpo(logprobs, entropy, mask, advantages.double(), loss_type="grpo")
    assert_near(
        [ours.logprobs, *with_grads(ours.loss, [hidden, weight])],
        [logprobs, *with_grads(theirs, exact)],
    )


def test_every_call_on_the_route_gives_the_same_log_probs(narrow_matmuls):
    hidden, weight, targets, mask = batch(2, 4, dtype=torch.bfloat16)
    trained = rlkern.sft_loss(hidden, weight, targets, mask)
    with torch.no_grad():
        plain = rlkern.sft_loss(hidden, weight, targets, mask)
    scores = rlkern.linear_logprobs(hidden, weight, targets, mask=mask)
    assert torch.equal(trained.loss, plain.loss) and not plain.loss.requires_grad
    assert torch.equal(trained.logprobs, plain.logprobs)
    assert torch.equal(trained.logprobs, scores.logprobs)


def test_the_loss_may_be_changed_in_place_but_not_an_input():
    hidden, weight, targets, mask = batch(2, 3)
    loss = rlkern.sft_loss(hidden, weight, targets, mask).loss
    expected = with_grads(loss / 4, [hidden, weight])
    loss /= 4
    torch.testing.assert_close(with_grads(loss, [hidden, weight]), expected)
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.skipif(GPU, reason="a device-side assertion ruins the CUDA context")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"targets": torch.full((2, 3), 131)}, r"targets\[0, 0\] is 131"),
        ({"mask": torch.full((2, 3), 0.5)}, r"mask\[0, 0\] is 0.5"),
        ({"num_tokens": 5}, "count is 6, but must be num_tokens"),
    ],
)
def test_bad_input_is_named_or_asserted(fault, message, monkeypatch):
    hidden, weight, targets, mask = batch(2, 3)
    given = {"targets": targets, "mask": mask | True} | fault
    with pytest.raises(ValueError, match=message):
        rlkern.sft_loss(hidden, weight, **given)
    monkeypatch.setattr("rlkern.head.token_loss.can_read", lambda tensor: False)
    with pytest.raises(RuntimeError, match="num_tokens the scored count"):
        rlkern.sft_loss(hidden, weight, **{"num_tokens": 6} | given)
