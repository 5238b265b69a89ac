"""What only a GPU shows. tests/kernels runs there too."""

import json

import pytest
import torch

import rlkern
from rlkern import tuner
from rlkern.kernels import resolve_device
from rlkern.kernels.deberta import trial as wide_blocks
from rlkern.kernels.head import streaming
from rlkern.kernels.head.routes import Route, Shape
from tests import oracle
from tests.kernels.test_distill import exact_divergences
from tests.oracle import batch, doubles, error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["triton", "cuda", "triton-product"])
def backend(request):
    with torch.device("cuda"):
        yield request.param


def step(hidden, weight, targets, mask, advantages, **options):
    out = rlkern.grpo_loss(hidden, weight, targets, mask, advantages, **options)
    return [out.logprobs, *torch.autograd.grad(out.loss, [hidden, weight])]


@pytest.mark.parametrize("budget", [1 << 26, None])
@pytest.mark.parametrize("vocab", [151936, 50257], ids=["qwen", "odd_vocabulary"])
def test_bf16_on_a_real_head_is_no_worse_than_eager(backend, budget, vocab):
    hidden, weight, _, mask = batch(4, 128, 1024, vocab, torch.bfloat16, spread=4)
    exact, advantages = doubles(hidden, weight), torch.randn(4)
    targets = torch.distributions.Categorical(logits=exact[0] @ exact[1].T).sample()
    ours = step(hidden, weight, targets, mask, advantages, backend=backend, memory_budget=budget)
    eager, truth = (
        oracle.grpo_step(*leaves, targets, mask, advantages) for leaves in ((hidden, weight), exact)
    )
    assert all(error(a, c) <= error(b, c) for a, b, c in zip(ours, eager, truth, strict=True))
    if backend == "triton-product":
        assert (ours[0] - truth[0]).abs().max() < 1e-3


@pytest.mark.parametrize("kernel", ["auto", "triton"])
@pytest.mark.parametrize("vocab", [151936, 50257])
def test_distill_loss_on_a_real_head_is_as_exact_as_eager(kernel, vocab):
    with torch.device("cuda"):
        student, teacher = (batch(2, 64, 1024, vocab, torch.bfloat16)[:2] for _ in range(2))

    def plain(student, teacher, dtype):
        sides = ((hidden @ weight.T).to(dtype) for hidden, weight in (student, teacher))
        return torch.autograd.grad(exact_divergences(*sides, 0.5).mean(), student)

    options = {"beta": 0.5, "backend": kernel, "memory_budget": 1 << 26}
    loss = rlkern.distill_loss(*student, *(x.detach() for x in teacher), None, **options).loss
    ours, eager = torch.autograd.grad(loss, student), plain(student, teacher, torch.float32)
    truth = plain(doubles(*student), doubles(*teacher), torch.float64)
    assert all(error(a, c) <= 2 * error(b, c) for a, b, c in zip(ours, eager, truth, strict=True))


def test_offsets_past_two_to_the_31(backend):
    hidden, weight, targets, _ = batch(1, 14200, 64, 151936, torch.bfloat16)
    results = []
    for rows in (slice(None), slice(-1, None)):
        part, logits = hidden[:, rows], (hidden[:, rows] @ weight.T).detach().requires_grad_()
        head = rlkern.linear_logprobs(
            part, weight, targets[:, rows], memory_budget=1 << 33, backend=backend
        )
        given = rlkern.token_logprobs(logits, targets[:, rows], backend=backend)
        grads = torch.autograd.grad((head.logprobs + given.logprobs).sum(), [part, logits])
        results.append(
            [tensor[0, -1].double() for tensor in (head.logprobs, given.logprobs, *grads)]
        )
    oracle.assert_near(*results, 2**-6)


def test_a_side_stream(backend):
    inputs = (*batch(4, 64, 64, 8192, torch.bfloat16), torch.randn(4))
    expected, stream = step(*inputs, backend=backend), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda._sleep(1 << 30)  # a kernel sent to the default stream would now run too late
    with torch.cuda.stream(stream):
        results = [tensor.clone() for tensor in step(*inputs, backend=backend)]
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))


def test_packed_input_and_advantages_never_sync(backend):
    hidden, weight, targets, _ = batch(1, 64, 64, 8192, torch.bfloat16)
    correct, lengths, ids = targets[0] % 2, targets[0] % 50, targets[0] % 8
    for mode in ("default", "error"):  # the first round compiles
        torch.cuda.set_sync_debug_mode(mode)
        try:
            shaped = rlkern.t2t_advantages(correct, lengths, ids, max_length=48, backend=backend)
            results = step(
                hidden[0],
                weight,
                targets[0],
                None,
                shaped.advantages,
                normalizer=64,
                memory_budget=1 << 18,
                backend=backend,
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.isfinite().all() for tensor in results)


def test_peak_memory_is_the_budget_and_the_gradients(backend):
    inputs, budget = (*batch(32, 512, 256, 65536, torch.bfloat16), torch.randn(32)), 1 << 27
    step(*inputs, memory_budget=budget, backend=backend)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(*inputs, memory_budget=budget, backend=backend)
    gradients = 4 * (inputs[0].numel() + inputs[1].numel())
    assert torch.cuda.max_memory_allocated() - before <= 1.1 * budget + gradients


def test_small_case(backend):
    """For compute-sanitizer: odd sizes, an overflowing row, both forms and a support."""
    hidden, weight, targets, mask = batch(2, 3, 72, 4203, torch.bfloat16)
    inputs = hidden, weight, targets, mask, torch.ones(2)
    support = torch.stack([targets, targets * 0 - 1, targets // 2], -1)
    for options in ({"temperature": 0.05}, {"entropy_coef": 0.1}, {"support": support}):
        assert all(tensor.isfinite().all() for tensor in step(*inputs, backend=backend, **options))
    assert rlkern.dpo_loss(*inputs, backend=backend).loss.isfinite()


def test_small_case_with_the_token_kernels(monkeypatch):
    """For compute-sanitizer: odd sizes, a row with no advantage, and one chunk or several."""
    monkeypatch.setattr(
        "rlkern.kernels.head.routes.choose", lambda *_: Route("triton", tokens=True)
    )
    with torch.device("cuda"):
        inputs = *batch(3, 5, 72, 4203, torch.bfloat16), torch.arange(3.0)
    for options in ({}, {"loss_type": "grpo", "memory_budget": 1 << 15}):
        assert all(tensor.isfinite().all() for tensor in step(*inputs, **options))


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        (streaming, ("bfloat16", 50257)),
        (streaming, ("float32", 151936)),
        (wide_blocks, (12, 64, 512)),
    ],
)
def test_a_trial_at_a_real_size_finds_nothing_wrong(kernel, shape):
    assert kernel.objection(resolve_device(), *shape) in (None, "it is no faster on this device")


def test_the_tuner_finds_no_kernel_wrong(capsys):
    """A tile may still be out for its shared memory, or for taking too long to compile."""
    device, shape = resolve_device(), Shape(1024, 50257)
    report = tuner.measure(device, shape, tuner.candidates(device, shape))
    with capsys.disabled():  # a row of the GPU check's report
        print("\n" + json.dumps({"chosen": str(report.route), "verdicts": report.verdicts}))
    assert report.complete, report
    assert all("as fast" in text or "its trial" in text for text in report.verdicts.values()), (
        report
    )
