import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlkern
from tests import oracle
from tests.oracle import assert_near, batch, budget, doubles, with_grads


def from_logits(logits, targets, backend, **options):
    """Runs given logits through the head, as the weight of a one-wide hidden state."""
    weight = torch.tensor(logits, dtype=torch.float32)[:, None].requires_grad_()
    out = rlkern.linear_logprobs(
        torch.ones(1, 1), weight, torch.tensor(targets), backend=backend, **options
    )
    return out, weight


@given(
    seed=st.integers(0, 2**31),
    vocab=st.sampled_from([2, 7, 33, 1025, 4096, 8301]),
    rows=st.sampled_from([1, 3, 100]),
    biased=st.booleans(),
    frozen=st.booleans(),
    entropy=st.booleans(),
    head=st.fixed_dictionaries(
        {},
        optional={
            "logit_scale": st.floats(0.1, 3),
            "softcap": st.floats(1, 1000),
            "temperature": st.floats(0.05, 2),
        },
    ),
)
def test_values_and_gradients_match_float64(
    backend, seed, vocab, rows, biased, frozen, entropy, head
):
    torch.manual_seed(seed)
    hidden, weight, targets, mask = batch(2, 4, 8, vocab)
    targets[1, 1] = -100
    inputs = [hidden, weight, *[torch.randn(vocab, requires_grad=True)] * biased]
    exact = doubles(*inputs)
    trained = 1 if frozen else len(inputs)
    for tensor in inputs[trained:]:
        tensor.requires_grad_(False)
    options = {
        "mask": mask,
        "bias": inputs[2] if biased else None,
        "memory_budget": budget(rows, weight),
    }
    ours = rlkern.linear_logprobs(
        hidden, weight, targets, entropy=entropy, backend=backend, **options, **head
    )
    theirs = oracle.scores(*exact[:2], targets, mask, *exact[2:], **head)
    count, upstream = 1 + entropy, torch.randn(2, 2, 4)
    assert_near(
        with_grads(torch.stack(ours[:count]), inputs[:trained], upstream[:count]),
        with_grads(torch.stack(theirs[:count]), exact[:trained], upstream[:count].double()),
    )
    assert ours.logprobs.dtype == torch.float32
    assert (ours.entropy is None) == (not entropy)


@pytest.mark.parametrize("gap", [18.0, 25.0, 45.0, -12.0, -25.0, -45.0, -90.0, -300.0])
@pytest.mark.parametrize("peak", [5, 8000])
@pytest.mark.parametrize("entropy", [False, True])
def test_confident_and_hopeless_tokens_keep_their_precision(backend, gap, peak, entropy):
    """A positive gap lifts the target (p > 0.999), and a negative one lifts another token."""
    logits = torch.randn(8301).mul(0.5).tolist()
    logits[peak] = abs(gap)
    target = peak if gap > 0 else 4200
    out, weight = from_logits(logits, [target], backend, entropy=entropy)
    (exact,) = doubles(weight)
    shifted = exact[:, 0] - exact[target, 0]
    others = torch.cat([shifted[:target], shifted[target + 1 :]])
    logprob = -torch.nn.functional.softplus(others.logsumexp(0), threshold=700)
    assert gap < 0 or logprob.exp() > 0.999
    assert_near(with_grads(out.logprobs[0], weight), with_grads(logprob, exact))
    if entropy and gap in (18.0, 25.0, -12.0):  # beyond these, the plain formula cancels in float64
        theirs = oracle.logit_scores(exact.T, torch.tensor([target]))[1]
        assert_near(with_grads(out.entropy[0], weight), with_grads(theirs[0], exact))


def test_entropy_of_a_confident_row_with_an_unlikely_target(backend):
    logits = torch.randn(4, 300)
    logits[:, 7], logits[:, 9] = 12.0, -15.0
    logits.requires_grad_()
    targets, (exact,) = torch.full((4,), 9), doubles(logits)
    ours = rlkern.token_logprobs(logits, targets, entropy=True, backend=backend).entropy
    theirs = oracle.logit_scores(exact, targets)[1]
    assert_near(with_grads(ours.sum(), logits), with_grads(theirs.sum(), exact))


@pytest.mark.parametrize(
    ("logits", "target", "options", "expected"),
    [
        ([4, 0], 1, {"temperature": 2}, -2.126928),
        ([60, 0], 1, {"logit_scale": 0.5, "softcap": 30, "temperature": 2}, -11.423923),
        ([-20] * 1025, 1024, {}, -6.932448),
        ([-100] * 1025, 0, {"softcap": 30}, -6.932448),
        ([3], 0, {}, 0.0),
    ],
)
def test_known_values(backend, logits, target, options, expected):
    out, _ = from_logits(logits, [target], backend, **options)
    assert out.logprobs.item() == pytest.approx(expected, rel=1e-6)


def test_minus_infinity_logits(backend):
    logits = torch.tensor([[0, 0, -math.inf]], requires_grad=True)
    given_logits = rlkern.token_logprobs(logits, torch.tensor([0]), entropy=True, backend=backend)
    from_bias, weight = from_logits([0, 0, 0], [0], backend, bias=logits[0].detach(), entropy=True)
    for out, leaf in ((given_logits, logits), (from_bias, weight)):
        assert out.entropy.item() == pytest.approx(0.693147, rel=1e-6)
        (grad,) = torch.autograd.grad(out.entropy + out.logprobs, leaf)
        assert grad.flatten().tolist() == pytest.approx([0.5, -0.5, 0], abs=1e-6)
    impossible = rlkern.token_logprobs(logits, torch.tensor([2]), entropy=True, backend=backend)
    assert impossible.logprobs.item() == -math.inf
    assert impossible.entropy.item() == pytest.approx(0.693147, rel=1e-6)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_broken_logit_shows_in_its_own_row_only(backend, bad):
    logits = torch.randn(2, 70)
    logits[0, 50] = bad
    logprobs = rlkern.token_logprobs(logits, torch.tensor([3, 3]), backend=backend).logprobs
    assert logprobs.isfinite().tolist() == [False, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("vocab", [5, 4099])
def test_token_logprobs_match_float64(backend, dtype, vocab):
    whole = (torch.randn(3, 5, vocab) * 4).to(dtype).requires_grad_()
    targets, mask, upstream = (
        torch.randint(vocab, (3, 4)),
        torch.rand(3, 4) > 0.3,
        torch.randn(2, 3, 4),
    )
    (exact,), before = doubles(whole), whole.detach().clone()
    out = rlkern.token_logprobs(
        whole[:, :-1], targets, mask=mask, entropy=True, temperature=0.7, backend=backend
    )
    ours = with_grads(torch.stack(out), whole, upstream)
    theirs = with_grads(
        torch.stack(oracle.logit_scores(exact[:, :-1] / 0.7, targets, mask)),
        exact,
        upstream.double(),
    )
    assert_near(ours[:1], theirs[:1])
    assert_near(ours[1:], theirs[1:], max(1e-4, torch.finfo(dtype).eps))
    assert torch.equal(whole, before)


VIEWS = {
    "sliced": lambda t: torch.stack([t, t], -1)[..., 1],
    "transposed": lambda t: t.mT.contiguous().mT,
    "offset": lambda t: torch.cat([t, t], -1)[..., t.shape[-1] :],
    "expanded": lambda t: t[:1].expand(t.shape),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_match_their_copies_and_are_not_written(backend, view):
    views = [view(tensor) for tensor in (*batch(), torch.randn(4, 7, 131, requires_grad=True))]
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in views]
    upstream, results = view(torch.randn(4, 7)), []
    for hidden, weight, targets, mask, logits in (views, copies):
        head = rlkern.linear_logprobs(hidden, weight, targets, mask=mask, backend=backend)
        rows = rlkern.token_logprobs(logits, targets, mask=mask, backend=backend)
        results.append(
            with_grads(head.logprobs + rows.logprobs, [hidden, weight, logits], upstream)
        )
    torch.testing.assert_close(*results)
    assert all(map(torch.equal, views, copies))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("rows", [2, 100])
@pytest.mark.parametrize("entropy", [False, True])
def test_upstream_gradient_and_backward_twice(backend, frozen, rows, entropy):
    hidden, weight, targets, _ = batch(1, 4)
    leaves = [hidden] if frozen else [hidden, weight]
    weight.requires_grad_(not frozen)
    options = {"entropy": entropy, "memory_budget": budget(rows, weight), "backend": backend}
    ours, exact = (
        rlkern.linear_logprobs(hidden, weight, targets, **options),
        doubles(hidden, weight),
    )
    theirs = oracle.scores(*exact, targets)
    for upstream in (torch.tensor([[0, 1, -2, 0.5]]), torch.randn(1, 4)):
        for i in range(1 + entropy):
            expected = with_grads(theirs[i], exact[: len(leaves)], upstream.double())
            assert_near(with_grads(ours[i], leaves, upstream), expected)


@pytest.mark.parametrize("rows", [3, 100])
def test_same_bits_with_and_without_gradient(backend, rows):
    hidden, weight, targets, mask = batch(vocab=4200, spread=15)
    options = {"mask": mask, "memory_budget": budget(rows, weight), "backend": backend}
    with torch.no_grad():
        plain = rlkern.linear_logprobs(hidden, weight, targets, **options).logprobs
    for head, entropy in ((weight, False), (weight, True), (weight.detach(), False)):
        assert torch.equal(
            rlkern.linear_logprobs(hidden, head, targets, entropy=entropy, **options).logprobs,
            plain,
        )


@pytest.mark.parametrize("target", [131, -1, 2**40])
def test_target_out_of_range(backend, target):
    hidden, weight, targets, mask = batch()
    targets[2, 0] = target
    with pytest.raises(ValueError, match=rf"targets\[2, 0\] is {target}"):
        rlkern.linear_logprobs(hidden, weight, targets, backend=backend)
    with pytest.raises(ValueError, match=rf"targets\[2, 0\] is {target}"):
        rlkern.token_logprobs(hidden @ weight.T, targets, backend=backend)
    mask[2, 0] = False
    assert (
        rlkern.linear_logprobs(hidden, weight, targets, mask=mask, backend=backend).logprobs[2, 0]
        == 0
    )


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0)])
def test_empty_batches(backend, shape):
    hidden, weight = (
        torch.randn(*shape, 4, requires_grad=True),
        torch.randn(9, 4, requires_grad=True),
    )
    targets = torch.zeros(shape, dtype=torch.long)
    head = rlkern.linear_logprobs(hidden, weight, targets, backend=backend).logprobs
    rows = rlkern.token_logprobs(hidden @ weight.T, targets, backend=backend).logprobs
    assert head.shape == rows.shape == shape
    assert not torch.autograd.grad((head + rows).sum(), weight)[0].any()


@pytest.mark.parametrize("frozen", [False, True])
def test_packed_input_that_is_not_read_on_the_host(backend, monkeypatch, frozen):
    """Rows with a target of -100 then stay in their chunk."""
    monkeypatch.setattr("rlkern.head.chunks.can_read", lambda tensor: False)
    hidden, weight, targets, mask = (
        t.flatten(0, 1) if i != 1 else t for i, t in enumerate(batch())
    )
    targets, upstream = targets.where(mask, -100), torch.randn(28)
    exact, count = doubles(hidden, weight), 1 if frozen else 2
    holed, head = hidden.where(mask[:, None], math.nan), weight.detach() if frozen else weight
    ours = rlkern.linear_logprobs(
        holed, head, targets, memory_budget=budget(5, weight), backend=backend
    )
    assert_near(
        with_grads(ours.logprobs, [hidden, weight][:count], upstream),
        with_grads(oracle.scores(*exact, targets)[0], exact[:count], upstream.double()),
    )


def test_float64_stays_float64():
    hidden, weight, targets, mask = batch(2, 3, 4, 9, torch.float64)

    def both(*inputs):
        return rlkern.linear_logprobs(*inputs, targets, mask=mask, entropy=True, softcap=3.0)

    assert both(hidden, weight).logprobs.dtype == torch.float64
    assert torch.autograd.gradcheck(both, (hidden, weight))
