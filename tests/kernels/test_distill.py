"""`distill_loss` and `linear_logprobs_at`, against float64."""

import math

import pytest
import torch

import rlkern
from tests import oracle
from tests.oracle import Watch, batch, budget, doubles, with_grads


def logits(hidden, weight, bias=None, scale=1.0, cap=None):
    values = torch.nn.functional.linear(hidden, weight, bias) * scale
    return cap * torch.tanh(values / cap) if cap else values


def exact_divergences(student, teacher, beta):
    q, p = student.softmax(-1), teacher.softmax(-1)

    def kl(a, b):
        return (a * (a.log() - b.log())).sum(-1)

    if beta in (0, 1):
        return kl(q, p) if beta else kl(p, q)
    mixed = (1 - beta) * q + beta * p
    return beta * kl(p, mixed) + (1 - beta) * kl(q, mixed)


@pytest.fixture
def served(backend):
    if backend == "cuda":
        pytest.skip("the cuda back end has no divergence kernel")
    return backend


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize(("rows", "frozen"), [(99, False), (6, False), (6, True)])
def test_against_float64(served, beta, rows, frozen):
    hidden, weight, _, mask = batch(2, 5)
    taught, teacher, *_ = batch(2, 5, width=24)
    bias, teacher_bias = torch.randn(2, 131)
    leaves = [hidden] if frozen else [hidden, weight, bias.requires_grad_()]
    caps = {"softcap": 5.0, "teacher_softcap": 9.0} if rows == 6 else {}
    hidden.data[~mask] = taught.data[~mask] = math.nan
    out = rlkern.distill_loss(
        *(hidden, weight.requires_grad_(not frozen), taught, teacher, mask),
        **{"bias": bias, "logit_scale": 1.5, "teacher_bias": teacher_bias, **caps},
        **{"teacher_logit_scale": 0.5, "beta": beta, "temperature": 0.7, "normalizer": 11},
        memory_budget=budget(rows, weight),
        backend=served,
    )
    exact = doubles(hidden.nan_to_num(), weight, bias)
    student = logits(*exact, 1.5, caps.get("softcap")) / 0.7
    others = doubles(taught.nan_to_num(), teacher, teacher_bias)
    truth = exact_divergences(
        student, logits(*others, 0.5, caps.get("teacher_softcap")) / 0.7, beta
    )
    truth = truth * mask
    entropy = torch.special.entr(student.softmax(-1)).sum(-1)[mask].mean()
    oracle.assert_near(
        [out.divergences, out.metrics["entropy"], *with_grads(3 * out.loss, leaves)],
        [truth, entropy, *with_grads(3 * truth.sum() / 11, exact[: len(leaves)])],
        1e-5,
    )


@pytest.mark.usefixtures("narrow_matmuls")
@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 2**-6), (torch.float16, 2**-9)])
def test_sixteen_bits_and_a_long_odd_row(served, dtype, error):
    hidden, weight, *_ = batch(1, 3, 8, 8201, dtype, spread=1)
    taught, teacher, *_ = batch(1, 3, 8, 8201, dtype, spread=1)
    loss = rlkern.distill_loss(hidden, weight, taught, teacher, None, beta=0.5, backend=served).loss
    exact = doubles(hidden, weight)
    truth = exact_divergences(logits(*exact), logits(*doubles(taught, teacher)), 0.5).mean()
    oracle.assert_near(
        with_grads(1024 * loss, [hidden, weight]), with_grads(1024 * truth, exact), error
    )


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_banned_ids_huge_logits_and_nan(served, beta):
    hidden, weight, *_ = batch(1, 3)
    hidden.data[0, 1] *= 30
    taught, bias = hidden.detach() + 0.3, torch.zeros(131)
    bias[100:] = -math.inf
    options = {"bias": bias, "teacher_bias": bias, "beta": beta, "backend": served}
    loss = rlkern.distill_loss(hidden, weight, taught, weight, None, **options).loss
    exact = doubles(hidden, weight)
    teacher = logits(taught.double(), exact[1][:100].detach())
    truth = exact_divergences(logits(exact[0], exact[1][:100]), teacher, beta).mean()
    oracle.assert_near(with_grads(loss, [hidden, weight]), with_grads(truth, exact), 1e-4)
    taught[0, 2, 0] = math.nan
    out = rlkern.distill_loss(hidden, weight, taught, weight, None, **options)
    assert out.divergences.isnan().tolist() == [[False, False, True]]


@pytest.mark.parametrize(("trained", "matmuls"), [(2, 4), (1, 3), (0, 2)])
def test_matmul_counts_with_many_chunks(trained, matmuls):
    hidden, weight, _, mask = batch()
    hidden, weight = hidden.requires_grad_(trained > 0), weight.requires_grad_(trained > 1)
    with Watch() as watch:
        room = budget(9, weight)
        loss = rlkern.distill_loss(hidden, weight, -hidden, weight, mask, memory_budget=room).loss
        if trained:
            loss.backward()
    assert watch.work == matmuls * mask.sum() * weight.numel()


def test_no_scored_token_a_narrower_teacher_and_compile():
    hidden, weight, _, mask = batch()
    taught, teacher, *_ = batch(dtype=torch.bfloat16)
    empty = rlkern.distill_loss(hidden, weight, taught, teacher, mask & False).loss
    assert not any(value.any() for value in with_grads(empty, [hidden, weight]))
    wide = rlkern.distill_loss(hidden, weight, taught.float(), teacher.float(), mask).loss
    step = torch.compile(
        lambda x: rlkern.distill_loss(x * 1, weight, taught, teacher, mask).loss, backend="eager"
    )
    torch.testing.assert_close(with_grads(step(hidden), [hidden]), with_grads(wide, [hidden]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beta": 1.5}, "beta must be"),
        ({"teacher_hidden": torch.zeros(4, 6, 16)}, "teacher_hidden must have shape"),
        ({"teacher_weight": torch.zeros(131, 8)}, "teacher_weight must have shape"),
        ({"teacher_weight": torch.zeros(192, 16)}, "192 rows and weight has 131"),
        ({"teacher_bias": torch.zeros(3)}, "teacher_bias must have shape"),
        ({"teacher_softcap": 0}, "teacher_softcap must be"),
        ({"backend": "cuda"}, "cannot serve distill_loss"),
    ],
)
def test_bad_input(change, message):
    hidden, weight, _, mask = batch()
    given = {"teacher_hidden": hidden, "teacher_weight": weight, "mask": mask}
    with pytest.raises(ValueError, match=message):
        rlkern.distill_loss(hidden, weight, **given | change)


@pytest.mark.parametrize("packed", [False, True])
def test_logprobs_of_several_ids(backend, packed):
    hidden, weight, _, mask = batch(2, 4)
    bias, ids = torch.randn(131, requires_grad=True), torch.randint(131, (2, 4, 5))
    ids[..., 1], ids[0, :, 3], ids[1, 0] = ids[..., 0], -1, -1  # a repeat, and padding
    if packed:
        hidden, ids, mask = hidden.flatten(0, 1), ids.flatten(0, 1), None
    leaves, upstream = [hidden, weight, bias], torch.randn(ids.shape)
    head = {"bias": bias, "softcap": 6.0, "temperature": 0.8, "backend": backend}
    ours, exact = (
        rlkern.linear_logprobs_at(hidden, weight, ids, mask=mask, **head),
        doubles(*leaves),
    )
    truth = (logits(*exact, cap=6.0) / 0.8).log_softmax(-1).gather(-1, ids.clamp(min=0))
    truth = truth * (ids >= 0) * (1 if packed else mask[..., None])
    oracle.assert_near(
        with_grads(ours, leaves, upstream), with_grads(truth, exact, upstream.double()), 1e-5
    )


def test_an_id_outside_the_vocabulary_is_named():
    hidden, weight, *_ = batch(1, 2)
    with pytest.raises(ValueError, match=r"ids\[0, 1, 0\] is 131"):
        rlkern.linear_logprobs_at(hidden, weight, torch.tensor([[[1], [131]]]))


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_each_vector_width_and_the_smallest_sizes(lanes, monkeypatch):
    module = pytest.importorskip("rlkern._cpu")
    if lanes > module.lanes:
        pytest.skip("this CPU has no such vectors")
    monkeypatch.setattr(module, "lanes", lanes)
    for tokens, vocab in [(0, 5), (3, 1), (3, 2), (2, 150_001)]:
        hidden, taught = torch.randn(2, tokens, 4)
        weight = torch.randn(vocab, 4) * 2
        exact = doubles(hidden)
        out = rlkern.distill_loss(hidden.requires_grad_(), weight, taught, weight, None, beta=0.9)
        both = (logits(states, weight.double()) for states in (*exact, taught.double()))
        truth = exact_divergences(*both, 0.9).sum() / max(tokens, 1)
        torch.testing.assert_close(
            with_grads(out.loss, [hidden]),
            with_grads(truth, exact),
            atol=1e-5,
            rtol=1e-5,
            check_dtype=False,
        )


def test_a_second_backward_and_autocast():
    hidden, weight, _, mask = batch()
    leaves, teacher = [hidden, weight], (-hidden.bfloat16(), weight.bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        loss = rlkern.distill_loss(*leaves, *teacher, mask, memory_budget=budget(9, weight)).loss
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    exact = doubles(*leaves)
    truth = exact_divergences(logits(*exact), logits(*doubles(*teacher)), 1)[mask].mean()
    oracle.assert_near(first, torch.autograd.grad(truth, exact), 2**-5)
