"""How many matmuls a call takes, how much it allocates, and users' own objectives."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rlkern
from rlkern.head.arguments import _default_budget
from tests import oracle
from tests.oracle import Watch, assert_near, batch, budget, doubles, with_grads

LOSSES = {
    "grpo": lambda *a, **k: rlkern.grpo_loss(*a, torch.ones(4, device=a[0].device), **k),
    "entropy bonus": lambda *a, **k: rlkern.grpo_loss(*a, torch.ones(4), entropy_coef=0.1, **k),
    "gspo": lambda *a, **k: rlkern.grpo_loss(
        *a, torch.ones(4), importance_sampling_level="sequence", **k
    ),
    "t2t": lambda *a, **k: rlkern.t2t_grpo_loss(*a, [1, 0, 0, 1], [0] * 4, max_length=9, **k),
    "dpo": lambda *a, **k: rlkern.dpo_loss(*a, torch.zeros(4), **k),
    "sft": rlkern.sft_loss,
    "own": lambda *a, **k: rlkern.fused_loss(lambda logp: logp.sum(1).square().sum(), *a, **k),
}


def matmuls(run, hidden, weight, mask):
    with Watch() as watch:
        if (value := run()).requires_grad:
            value.sum().backward()
    return watch.work / (mask.sum().item() * weight.numel())


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("rows", [14, 100])
def test_losses_take_the_fewest_matmuls(backend, loss, rows):
    hidden, weight, targets, mask = batch(vocab=320)

    def count(head):
        options = {"memory_budget": budget(rows, weight), "backend": backend}
        return matmuls(
            lambda: loss(hidden, head, targets, mask, **options).loss, hidden, weight, mask
        )

    assert (count(weight), count(weight.detach())) == (3, 2)
    with torch.no_grad():
        assert count(weight) == 1


@pytest.mark.parametrize("entropy", [False, True])
def test_linear_logprobs_recomputes_only_what_does_not_fit(backend, entropy):
    hidden, weight, targets, mask = batch(4, 5, vocab=320)
    mask |= True

    def count(head, rows):
        options = {"entropy": entropy, "memory_budget": budget(rows, weight), "backend": backend}
        return matmuls(
            lambda: rlkern.linear_logprobs(hidden, head, targets, **options).logprobs,
            hidden,
            weight,
            mask,
        )

    assert [count(weight, 20), count(weight, 15), count(weight.detach(), 3)] == [3, 3.25, 2]


def test_only_a_unit_over_the_budget_is_recomputed(backend):
    hidden, weight, targets, _ = batch(vocab=320)
    mask = torch.arange(7) < torch.tensor([[7], [2], [7], [2]])
    options = {"memory_budget": budget(10, weight), "backend": backend}
    run = lambda: LOSSES["dpo"](hidden, weight, targets, mask, **options).loss  # noqa: E731
    assert matmuls(run, hidden, weight, mask) == pytest.approx(3 + 4 / 18)


@pytest.mark.parametrize("rows", [5, 100])
@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 2), ({"skip_zero_advantage": True}, 1.5), ({"entropy_coef": 1}, 3)],
)
def test_zero_advantage_rows(backend, rows, options, expected):
    hidden, weight, targets, mask = batch(vocab=320)
    inputs = hidden, weight, targets, mask | True, torch.tensor([0.0, 1, 0, -1])
    options = {**options, "memory_budget": budget(rows, weight), "backend": backend}
    assert (
        matmuls(lambda: rlkern.grpo_loss(*inputs, **options).loss, hidden, weight, inputs[3])
        == expected
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_large_buffer_without_a_trainable_head(backend, dtype):
    hidden, weight, targets, mask = batch(4, 4, 64, 16384, dtype)
    limit, advantages = budget(4, weight), torch.ones(4)
    options = {"memory_budget": limit, "backend": backend}
    with Watch() as watch:
        frozen = rlkern.grpo_loss(hidden, weight.detach(), targets, mask, advantages, **options)
        frozen.loss.backward()
        with torch.no_grad():
            plain = rlkern.grpo_loss(hidden, weight, targets, mask, advantages, **options)
    assert torch.equal(frozen.logprobs, plain.logprobs)
    assert max(watch.sizes) <= max(2 * limit, 2048 * 64 * 4) < weight.numel() * weight.itemsize


def test_a_trainable_head_allocates_one_chunk_and_one_gradient(backend):
    hidden, weight, targets, mask = batch(4, 7, 32, 4096)
    limit = budget(4, weight)
    with Watch() as watch:
        rlkern.grpo_loss(
            hidden, weight, targets, mask, torch.ones(4), memory_budget=limit, backend=backend
        ).loss.backward()
    assert [size for size in watch.sizes if size > limit] == [weight.numel() * 4]


@pytest.mark.parametrize(
    ("width", "vocab"), [(1024, 151936), (4096, 151936), (2304, 256000), (768, 50257)]
)
def test_a_gpus_default_chunk_fills_it(width, vocab):
    """Under 4,096 rows, dX leaves multiprocessors idle."""
    limit = _default_budget(torch.empty(vocab, width, device="meta"), None)
    assert limit // (2 * (vocab + -vocab % 64)) >= 4096


OBJECTIVES = {
    "token": lambda logp, entropy: (logp.exp() * entropy).sum(),
    "sequence": lambda logp, entropy: (logp.sum(1) * entropy.sum(1)).sum(),
    "pair": lambda logp, entropy: (logp[:2].sum(1) - logp[2:].sum(1)).square().sum(),
    "batch": lambda logp, entropy: logp.sum(1).logsumexp(0) * entropy.mean(),
}


@pytest.mark.parametrize("unit", OBJECTIVES)
@pytest.mark.parametrize("declared", ["right", "too small"])
def test_own_objective_is_right_whatever_its_unit(backend, unit, declared, recwarn):
    hidden, weight, targets, mask = batch()
    exact, objective = doubles(hidden, weight), OBJECTIVES[unit]
    options = {"unit": unit if declared == "right" else "token", "memory_budget": budget(4, weight)}
    ours = rlkern.fused_loss(
        objective, hidden, weight, targets, mask, entropy=True, backend=backend, **options
    )
    assert_near(
        with_grads(ours.loss, [hidden, weight]),
        with_grads(objective(*oracle.scores(*exact, targets, mask)), exact),
    )
    assert any("larger unit" in str(warning.message) for warning in recwarn) == (
        options["unit"] != unit
    )


@pytest.mark.parametrize("rows", [7, 100])
def test_own_objective_keeps_its_other_gradients_and_metrics(backend, rows):
    hidden, weight, targets, mask = batch()
    value_head = torch.randn(16, requires_grad=True)
    leaves, exact = [hidden, weight, value_head], doubles(hidden, weight, value_head)
    values = (hidden @ value_head).tanh()
    ours = rlkern.fused_loss(
        lambda logp: ((logp * values).sum(), {"lowest": logp.min()}),
        hidden,
        weight,
        targets,
        mask,
        memory_budget=budget(rows, weight),
        backend=backend,
    )
    logprobs = oracle.scores(*exact[:2], targets, mask)[0]
    assert_near(
        with_grads(ours.loss, leaves),
        with_grads((logprobs * (exact[0] @ exact[2]).tanh()).sum(), exact),
    )
    assert_near([ours.metrics["lowest"]], [logprobs.min()])


@pytest.mark.parametrize("rows", [7, 100])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, rows, reentrant):
    hidden, weight, targets, mask = batch()

    def loss(*leaves):
        return LOSSES["grpo"](
            *leaves, targets, mask, memory_budget=budget(rows, weight), backend=backend
        ).loss

    checkpoint(loss, hidden, weight, use_reentrant=reentrant).backward()
    torch.testing.assert_close(
        (hidden.grad, weight.grad), torch.autograd.grad(loss(hidden, weight), [hidden, weight])
    )


@pytest.mark.parametrize("rows", [7, 100])
def test_an_odd_vocabulary_is_multiplied_in_two_parts(backend, rows, monkeypatch):
    monkeypatch.setattr("rlkern.kernels.head.matmuls._NEEDS_ALIGNMENT", ("cpu", "cuda"))
    hidden, weight, targets, mask = batch(vocab=33)
    leaves, advantages = [hidden, weight, torch.randn(33).requires_grad_()], torch.randn(4, 1)
    options = {"bias": leaves[2], "memory_budget": budget(rows, weight), "backend": backend}
    ours = rlkern.linear_logprobs(hidden, weight, targets, mask=mask, **options).logprobs
    exact = doubles(*leaves)
    theirs = oracle.scores(*exact[:2], targets, mask, exact[2])[0]
    assert_near(
        with_grads((ours * advantages).sum(), leaves),
        with_grads((theirs * advantages).sum(), exact),
    )


@pytest.mark.parametrize("rows", [7, 100])
def test_changing_an_input_before_backward_raises(rows):
    hidden, weight, targets, mask = batch()
    loss = LOSSES["grpo"](hidden, weight, targets, mask, memory_budget=budget(rows, weight)).loss
    with torch.no_grad():
        weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["grpo", "gspo", "dpo"])
def test_values_are_read_on_the_host_once(monkeypatch, name):
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: reads.append(self) or tolist(self))
    hidden, weight, targets, mask = batch()
    with Watch() as watch:
        LOSSES[name](
            hidden, weight, targets, mask.float(), memory_budget=budget(7, weight)
        ).loss.backward()
    assert len(reads) == 1
    assert not {"_local_scalar_dense", "nonzero", "masked_select", "equal"} & set(watch.names)


@pytest.mark.parametrize("loss", ["sft", "grpo", "distill"])
def test_a_caller_that_gives_its_count_has_no_sync(loss, monkeypatch):
    hidden, weight, targets, mask = batch()
    given = {
        "sft": (targets, mask),
        "grpo": (targets, mask, torch.tensor([1.0, 0, -2, 3])),
        "distill": (-hidden, weight, mask),
    }[loss]

    def run(**count):
        function = getattr(rlkern, f"{loss}_loss")
        out = function(hidden, weight, *given, memory_budget=budget(7, weight), **count)
        return [out[1], *with_grads(out.loss, [hidden, weight])]

    expected, count = run(), int(mask.sum())
    with pytest.raises(ValueError, match=f"count is {count}, but must be num_tokens"):
        run(num_tokens=count - 1)
    monkeypatch.setattr("rlkern.head.checks.can_read", lambda tensor: False)
    with monkeypatch.context() as patch:
        for reader in ("tolist", "item", "__bool__", "__int__"):
            patch.setattr(torch.Tensor, reader, None)
        found = run(num_tokens=count)
    torch.testing.assert_close(found, expected)
