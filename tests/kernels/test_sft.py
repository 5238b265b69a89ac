"""`sft_loss` against PyTorch's cross entropy in float64."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import rlkern
from tests import oracle
from tests.oracle import assert_near, batch, budget, doubles, with_grads


def exact_loss(hidden, weight, bias, targets, mask):
    logits = 5 * torch.tanh(0.5 * (hidden @ weight.T + bias) / 5) / 0.7
    return cross_entropy(logits[mask], targets[mask])


HEAD = {"logit_scale": 0.5, "softcap": 5.0, "temperature": 0.7}


@pytest.mark.parametrize("rows", [5, 100])
def test_it_is_the_cross_entropy(backend, rows):
    dtype, tolerance = (torch.float64, 1e-12) if backend == "torch" else (torch.float32, 1e-5)
    hidden, weight, targets, mask = batch(dtype=dtype)
    leaves = [hidden, weight, torch.randn(131, dtype=dtype).requires_grad_()]
    options = {"bias": leaves[2], "memory_budget": budget(rows, weight, dtype.itemsize), **HEAD}
    out = rlkern.sft_loss(hidden, weight, targets, mask, backend=backend, **options)
    exact = doubles(*leaves)
    truth = with_grads(exact_loss(*exact, targets, mask), exact)
    assert_near(with_grads(out.loss, leaves), truth, tolerance)
    entropy = oracle.scores(*exact[:2], targets, mask, exact[2], **HEAD)[1]
    assert_near([out.metrics["entropy"]], [entropy[mask].mean()], tolerance)
    assert out.metrics["num_tokens"] == mask.sum()


def test_packed_micro_batches_add_up():
    hidden, weight, targets, mask = batch()
    labels, leaves = targets.where(mask, -100), [hidden, weight]
    parts = sum(
        rlkern.sft_loss(rows, weight, ids, None, normalizer=mask.sum()).loss
        for rows, ids in zip(hidden, labels, strict=True)
    )
    exact = doubles(*leaves)
    whole = cross_entropy((exact[0] @ exact[1].T).flatten(0, 1), labels.flatten())
    assert_near(with_grads(parts, leaves), with_grads(whole, exact), 1e-5)


def test_no_scored_token_gives_zeros():
    hidden, weight, targets, mask = batch()
    loss = rlkern.sft_loss(hidden, weight, targets, mask & False).loss
    assert not any(tensor.any() for tensor in with_grads(loss, [hidden, weight]))
