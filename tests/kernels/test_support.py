import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlkern
from tests import oracle
from tests.oracle import Watch, assert_near, batch, doubles, with_grads


def random_support(targets, vocab, size):
    """With padding and repeats, and the target somewhere."""
    ids = torch.randint(vocab, (*targets.shape, size)).where(
        torch.rand(*targets.shape, size) > 0.2, -1
    )
    return ids.scatter(-1, torch.randint(size, (*targets.shape, 1)), targets[..., None])


def plain(hidden, weight, targets, mask, support, bias=0, softcap=None):
    logits = hidden @ weight.T + bias
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    allowed = (support[..., None] == torch.arange(len(weight))).any(-2)
    return oracle.logit_scores(logits.where(allowed, -math.inf) / 0.7, targets, mask)[0]


@settings(max_examples=8)
@given(
    seed=st.integers(0, 2**31),
    size=st.sampled_from([20, 3]),
    width=st.sampled_from([8, 1030]),
    softcap=st.sampled_from([None, 2.0]),
)
def test_matches_float64(backend, seed, size, width, softcap):
    torch.manual_seed(seed)
    hidden, weight, targets, mask = batch(2, 4, width, 23)
    support, bias = random_support(targets, 23, size), torch.randn(23, requires_grad=True)
    exact, upstream = doubles(hidden, weight, bias), torch.randn(2, 4)
    ours = rlkern.linear_logprobs(
        hidden.where(mask[..., None], math.nan),
        weight,
        targets,
        mask=mask,
        support=support,
        bias=bias,
        softcap=softcap,
        temperature=0.7,
        backend=backend,
    )
    theirs = plain(*exact[:2], targets, mask, support, exact[2], softcap)
    assert_near(
        with_grads(ours.logprobs, [hidden, weight, bias], upstream),
        with_grads(theirs, exact, upstream.double()),
    )


@pytest.mark.parametrize("entropy_coef", [0.0, 0.1])
def test_loss_has_a_dense_matmul_only_for_the_entropy(backend, entropy_coef):
    hidden, weight, targets, mask = batch()
    support, advantages, exact = (
        random_support(targets, 131, 4),
        torch.randn(4),
        doubles(hidden, weight),
    )
    options = {
        "support": support,
        "entropy_coef": entropy_coef,
        "temperature": 0.7,
        "backend": backend,
    }
    with Watch() as watch:
        ours = with_grads(
            rlkern.grpo_loss(hidden, weight, targets, mask, advantages, **options).loss,
            [hidden, weight],
        )
    entropy = oracle.scores(*exact, targets, mask, temperature=0.7)[1]
    theirs = oracle.grpo(
        plain(*exact, targets, mask, support),
        entropy,
        mask,
        advantages.double(),
        entropy_coef=entropy_coef,
    )
    assert_near(ours, with_grads(theirs, exact))
    assert (watch.work >= mask.sum() * weight.numel()) == bool(entropy_coef)


def test_bf16_weight_gradient_is_summed_in_fp32_in_a_fixed_order(backend):
    count = 1024 if backend != "triton" or torch.cuda.is_available() else 264
    hidden, targets = (
        torch.ones(count, 1, dtype=torch.bfloat16),
        torch.zeros(count, dtype=torch.long),
    )
    weight, support = (
        torch.zeros(3, 1, dtype=torch.bfloat16, requires_grad=True),
        torch.tensor([[2, 0]]).expand(count, 2),
    )
    out = rlkern.linear_logprobs(hidden, weight, targets, support=support, backend=backend)
    assert torch.autograd.grad(out.logprobs.sum(), weight)[0].flatten().tolist() == [
        count / 2,
        0,
        -count / 2,
    ]


@pytest.mark.parametrize(
    ("ids", "message"),
    [([4, 5], "must be in its row of support"), ([0, 131], r"support\[0, 0, 1\] is 131")],
)
def test_bad_support(backend, ids, message):
    hidden, weight, targets, _ = batch()
    with pytest.raises(ValueError, match=message):
        rlkern.linear_logprobs(
            hidden, weight, targets * 0, support=torch.tensor(ids).expand(4, 7, 2), backend=backend
        )


def test_a_support_on_logits_that_exist(backend):
    hidden, weight, targets, mask = batch()
    support, exact = random_support(targets, len(weight), 6), doubles(hidden, weight)
    logits = (hidden @ weight.T).where(mask[..., None], math.nan)
    options = {"mask": mask, "support": support, "temperature": 0.7, "backend": backend}
    ours = rlkern.token_logprobs(logits, targets, entropy=True, **options)
    entropy = oracle.scores(*exact, targets, mask, temperature=0.7)[1]
    truth = plain(*exact, targets, mask, support) + entropy
    assert_near(with_grads(sum(ours).sum(), [hidden, weight]), with_grads(truth.sum(), exact))
    with pytest.raises(ValueError, match="must be in its row of support"):
        rlkern.token_logprobs(logits, targets, **options | {"support": support * 0 - 1})
