"""16-bit inputs: on the device's own matmuls and, on a CPU, also on those that a GPU would use."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import rlkern
from rlkern.kernels.head import matmuls as head_matmuls
from rlkern.kernels.head import reference
from rlkern.kernels.head.contract import Transform
from rlkern.kernels.head.gradients import Inputs
from rlkern.kernels.head.library import LibraryHead
from tests import oracle
from tests.oracle import batch, budget, doubles, error, with_grads


@pytest.fixture(params=["own matmuls", "16-bit matmuls"])
def matmuls(request):
    if request.param == "16-bit matmuls":
        request.getfixturevalue("narrow_matmuls")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [24, 1000])
@pytest.mark.parametrize(
    "head", [{}, {"softcap": 30.0, "temperature": 0.8}], ids=["plain", "capped"]
)
def test_no_worse_than_eager(backend, matmuls, dtype, rows, head):
    hidden, weight, _, mask = batch(4, 32, 64, 1025, dtype, spread=4)
    exact, advantages = doubles(hidden, weight), torch.randn(4)
    targets = torch.distributions.Categorical(logits=exact[0] @ exact[1].T).sample()

    def plain(*leaves):
        return oracle.grpo_step(*leaves, targets, mask, advantages, **head)

    out = rlkern.grpo_loss(
        hidden,
        weight,
        targets,
        mask,
        advantages,
        memory_budget=budget(rows, weight),
        backend=backend,
        **head,
    )
    ours = [out.logprobs, *torch.autograd.grad(out.loss, [hidden, weight])]
    assert [tensor.dtype for tensor in ours] == [torch.float32, dtype, dtype]
    for mine, eager, truth in zip(ours, plain(hidden, weight), plain(*exact), strict=True):
        assert error(mine, truth) <= error(eager, truth)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [5, 100])
def test_autocast_with_fp32_weights(backend, matmuls, dtype, rows):
    hidden, weight, targets, mask = batch()
    bias, narrow = torch.randn(131, requires_grad=True), hidden.detach().to(dtype).requires_grad_()
    leaves, exact = [narrow, weight, bias], doubles(narrow, weight, bias)
    options = {"bias": bias, "memory_budget": budget(rows, weight, 2), "backend": backend}
    with torch.autocast(hidden.device.type, dtype):
        ours = with_grads(
            rlkern.fused_loss(torch.sum, narrow, weight, targets, mask, **options).loss, leaves
        )
    assert [tensor.dtype for tensor in ours] == [torch.float32, dtype, torch.float32, torch.float32]
    theirs = with_grads(oracle.scores(*exact[:2], targets, mask, exact[2])[0].sum(), exact)
    oracle.assert_near(ours, theirs, 2 * torch.finfo(dtype).eps)


def test_sums_are_not_kept_in_bf16(backend, matmuls):
    count = (
        1024 if backend != "triton" or torch.cuda.is_available() else 520
    )  # the interpreter is slow
    hidden, targets = (
        torch.ones(count, 1, dtype=torch.bfloat16),
        torch.zeros(count, dtype=torch.long),
    )
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    out = rlkern.fused_loss(
        lambda logp: -logp.sum(), hidden, weight, targets, memory_budget=1, backend=backend
    )
    assert torch.autograd.grad(out.loss, weight)[0].flatten().tolist() == [-count / 2, count / 2]


def test_dpo_margin_of_long_sequences(backend, matmuls):
    """Sequence log-probs of -1000 and -1001 are the same number in bf16."""
    hidden = torch.full((2, 4, 1), 250.0, dtype=torch.bfloat16)
    hidden[1, 0] = 251.0
    weight, targets = (
        torch.tensor([[0.0], [1.0]], dtype=torch.bfloat16),
        torch.zeros(2, 4, dtype=torch.long),
    )
    out = rlkern.dpo_loss(hidden, weight, targets, None, torch.zeros(2), beta=1.0, backend=backend)
    assert out.logprobs.sum(1).tolist() == [-1000, -1001]
    assert out.metrics["rewards/margins"].item() == 1


@pytest.mark.parametrize("rows", [2, 100])
def test_fp16_gradients_get_the_loss_scale_before_rounding(backend, matmuls, rows):
    """Four of 4,096 tokens, with 32,768 equal logits: 65536 / 4096 / 32768 a logit."""
    hidden, targets = torch.eye(4, dtype=torch.float16), torch.zeros(4, dtype=torch.long)
    weight = torch.zeros(32768, 4, dtype=torch.float16, requires_grad=True)
    options = {"normalizer": 4096, "memory_budget": budget(rows, weight, 2), "backend": backend}
    loss = rlkern.grpo_loss(hidden, weight, targets, None, torch.ones(4), **options).loss
    logits = hidden @ weight.T
    given = -rlkern.token_logprobs(logits, targets, backend=backend).logprobs.sum() / 4096
    for value in (loss, given):
        (grad,) = torch.autograd.grad(value * 65536, weight)
        assert grad[1:].unique().tolist() == [pytest.approx(4.88e-4, rel=1e-3)]


def test_identical_bits_on_every_run(backend):
    count, runs = (4096, 20) if backend != "triton" or torch.cuda.is_available() else (32, 3)
    hidden, weight, _, _ = batch(1, count)
    targets, results = torch.full((1, count), 5), []
    for _ in range(runs):
        options = {"memory_budget": budget(count // 3, weight), "backend": backend}
        out = rlkern.grpo_loss(hidden, weight, targets, None, torch.ones(1), **options)
        results.append([out.logprobs, *with_grads(out.loss, [hidden, weight])])
    assert all(all(map(torch.equal, result, results[0])) for result in results)


@pytest.mark.parametrize("rows", [5, 100])
def test_a_frozen_heads_entropy_has_the_same_bits_without_gradient(backend, rows):
    """Confident wrong predictions, whose entropy is a small difference of large terms."""
    hidden, weight, targets, mask = batch(spread=10)
    options = {"mask": mask, "entropy": True, "memory_budget": budget(rows, weight)}
    tracked, plain = (
        rlkern.linear_logprobs(given, weight.detach(), targets, backend=backend, **options)
        for given in (hidden, hidden.detach())
    )
    assert all(map(torch.equal, tracked, plain))
    exact = doubles(hidden, weight)
    truth = with_grads(oracle.scores(*exact, targets, mask)[0].sum(), exact[:1])
    oracle.assert_near(with_grads(tracked.logprobs.sum(), [hidden]), truth)


@pytest.mark.skipif(not torch.version.cuda, reason="fake GPU tensors need torch's CUDA build")
@pytest.mark.parametrize(("capability", "mixed"), [((7, 5), False), ((8, 0), True)])
def test_bf16_is_summed_into_fp32_only_on_cards_where_torch_allows_it(
    monkeypatch, capability, mixed
):
    """On fake tensors. Below sm_80, such as on a T4, torch refuses `out_dtype` for bf16."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(head_matmuls, "_multiplies_bf16", head_matmuls._multiplies_bf16.__wrapped__)
    asked = []
    for name in ("mm", "addmm"):
        monkeypatch.setattr(torch, name, lambda *_, out, **more: asked.append(more) or out)
    with FakeTensorMode(), torch.device("cuda"):
        hidden, weight = (torch.empty(size, 16, dtype=torch.bfloat16) for size in (9, 128))
        inputs, plain = Inputs(hidden, weight, None), Transform(0.0, 1.0)
        kernel = LibraryHead(inputs, torch.bfloat16, plain, reference)
        block = torch.empty(9, 128, dtype=kernel.dtype)
        head_matmuls.project_back(block, kernel.weight, torch.empty(9, 16))
    assert kernel.weight.dtype == torch.bfloat16  # no second copy of the head
    assert ["out_dtype" in more for more in asked] == [mixed]
