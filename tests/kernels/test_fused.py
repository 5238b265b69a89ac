"""The Triton matmul with the target-shift epilogue."""

import json
import math

import pytest
import torch

import rlkern
from benchmarks import routes as route_benchmark
from rlkern.cli.bench.cases import Case
from rlkern.kernels import backends
from rlkern.kernels.head import routes
from tests import oracle
from tests.oracle import Watch, batch, budget, doubles, with_grads

pytestmark = pytest.mark.usefixtures("triton_device")
FUSED = {"backend": "triton-product"}
# The interpreter ignores warps and stages, so sm_90's tiles stand for every card's.
MAJOR = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 9


@pytest.fixture(params=["own loads", "pointer loads"])
def loads(request, monkeypatch):
    if request.param == "pointer loads":
        monkeypatch.setattr(
            "rlkern.kernels.head.triton_matmul.uses_descriptors", lambda device: False
        )


@pytest.mark.parametrize(("width", "vocab"), [(64, 256), (72, 301)])
@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize(
    "head", [{}, {"softcap": 30.0, "logit_scale": 2.0}, {"temperature": 0.05}], ids=str
)
def test_logits_are_never_rounded(loads, width, vocab, entropy, head):
    """The low temperature overflows most rows, which then run again."""
    hidden, weight, targets, mask = batch(3, 9, width, vocab, torch.bfloat16, spread=4)
    leaves = [hidden, weight, torch.randn(vocab).bfloat16().requires_grad_()]
    upstream, count = torch.randn(1 + entropy, 3, 9), 1 + entropy

    def plain(*inputs):
        both = torch.stack(oracle.scores(*inputs[:2], targets, mask, inputs[2], **head)[:count])
        return with_grads(both, inputs, upstream.to(both.dtype))

    out = rlkern.linear_logprobs(
        hidden, weight, targets, mask=mask, bias=leaves[2], entropy=entropy, **head, **FUSED
    )
    ours, exact = with_grads(torch.stack(out[:count]), leaves, upstream), plain(*doubles(*leaves))
    assert (ours[0] - exact[0]).abs().max() < 1e-3
    for mine, eager, truth in zip(ours[1:], plain(*leaves)[1:], exact[1:], strict=True):
        # 2^-8 is one rounding to bf16 at its worst. The entropy's gradient reads stored logits.
        assert oracle.error(mine, truth) <= max(2**-8, entropy * oracle.error(eager, truth))


def test_many_tiles_with_one_overflowing_row(loads):
    hidden, weight, targets, _ = batch(1, 150, 8, 200, torch.bfloat16)
    hidden = hidden.detach()
    hidden[0, 140] *= 100
    ours = rlkern.linear_logprobs(hidden, weight.detach(), targets, **FUSED).logprobs
    exact = oracle.scores(*doubles(hidden, weight), targets)[0]
    assert exact[0, 140] < -88
    assert (ours - exact).abs().max() < 1e-3


@pytest.mark.parametrize("tile", routes.candidate_tiles(MAJOR), ids=lambda tile: str(list(tile)))
def test_each_candidate_tile(tile, monkeypatch):
    """Several tiles each way, with a row that overflows."""
    monkeypatch.setattr(routes, "DEFAULT_TILE", tile)
    hidden, weight, targets, _ = batch(1, 130, 136, 300, torch.bfloat16)
    hidden.data[0, -1] *= 100
    leaves, exact = [hidden, weight], doubles(hidden, weight)
    ours = with_grads(
        rlkern.linear_logprobs(*leaves, targets, **FUSED).logprobs,
        leaves,
        torch.ones(targets.shape),
    )
    truth = with_grads(oracle.scores(*exact, targets)[0], exact, torch.ones(targets.shape).double())
    assert (ours[0] - truth[0]).abs().max() < 1e-3
    oracle.assert_near(ours[1:], truth[1:], 2**-7)


def test_forward_has_no_library_matmul_and_the_same_bits_in_every_form():
    hidden, weight, targets, mask = batch(dtype=torch.bfloat16)
    options = {"mask": mask, "memory_budget": budget(7, weight, 2), **FUSED}
    with Watch() as watch:
        results = [
            rlkern.linear_logprobs(hidden, weight, targets, entropy=e, **options).logprobs
            for e in (False, True)
        ]
        with torch.no_grad():
            results.append(rlkern.linear_logprobs(hidden, weight, targets, **options).logprobs)
    assert watch.work == 0
    assert all(torch.equal(result, results[0]) for result in results)


def test_views_holes_and_minus_infinity(monkeypatch):
    monkeypatch.setattr("rlkern.head.chunks.can_read", lambda tensor: False)
    hidden = torch.randn(49).bfloat16()[1:].view(6, 8).requires_grad_()
    weight = torch.randn(8, 5).bfloat16().T.requires_grad_()
    bias, targets = (
        torch.tensor([0, 0, 0, 0, -math.inf]).bfloat16(),
        torch.tensor([0, -100, 1, 2, -100, 3]),
    )
    ours, exact = (
        rlkern.linear_logprobs(hidden, weight, targets, bias=bias, **FUSED),
        doubles(hidden, weight),
    )
    theirs = oracle.scores(*exact, targets, bias=bias.double())[0]
    oracle.assert_near(
        with_grads(ours.logprobs.sum(), [hidden, weight]), with_grads(theirs.sum(), exact), 2**-6
    )


@pytest.mark.parametrize(("width", "dtype"), [(12, torch.bfloat16), (16, torch.float32)])
def test_it_does_not_fall_back_when_named(width, dtype):
    with pytest.raises(ValueError, match="needs bfloat16 and a hidden size"):
        rlkern.linear_logprobs(*batch(width=width, dtype=dtype)[:3], **FUSED)


def test_the_sweep_gives_a_table_that_routes(tmp_path, monkeypatch):
    device = torch.empty(0).device
    row = route_benchmark.measure(Case(4, 16, 70), device, ("triton",))
    assert all(value < 1e-3 for value in row["errors"].values() if not isinstance(value, str))
    entries = [row | {"tile": None}, row | {"hidden": 4096, "tile": list(routes.DEFAULT_TILE)}]
    (tmp_path / "routes.json").write_text(json.dumps({"Card": entries}))
    monkeypatch.setenv("RLKERN_ROUTES", str(tmp_path / "routes.json"))

    monkeypatch.setenv("RLKERN_TUNE", "0")

    def fused(card, width, dtype=torch.bfloat16):
        monkeypatch.setattr(backends, "card", lambda device: (card, True))
        shape = routes.Shape(width, 70, str(dtype).removeprefix("torch."))
        return routes.choose("auto", torch.device("cuda"), dtype, shape).tile is not None

    assert fused("Card", 2048)
    assert not (
        fused("Card", 64) or fused("Card", 2048, torch.float32) or fused("Other card", 4096)
    )
