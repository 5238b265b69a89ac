"""torch.compile(fullgraph=True) around each public function, and the operators behind it."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import rlkern
from rlkern.kernels.head import matmuls
from tests.oracle import batch, budget, with_grads

BUDGET = budget(14, torch.empty(131))


def rows(mask):
    return mask.sum(1) / 3 - 1.1


CALLS = {
    "linear": lambda x, w, t, m: (
        sum(rlkern.linear_logprobs(x, w, t, mask=m, entropy=True, softcap=5.0)).square().sum()
    ),
    "logits": lambda x, w, t, m: (
        sum(rlkern.token_logprobs(x @ w.T, t, mask=m, entropy=True)).square().sum()
    ),
    "support": lambda x, w, t, m: rlkern.linear_logprobs(
        x, w, t, mask=m, support=torch.stack([t // 2, t], -1)
    ).logprobs.sum(),
    "grpo": lambda x, w, t, m: (
        3
        * rlkern.grpo_loss(
            x, w, t, m, rows(m), bias=w[:, 0], entropy_coef=0.1, memory_budget=BUDGET
        ).loss
    ),
    "frozen": lambda x, w, t, m: (
        rlkern.grpo_loss(x, w.detach(), t, m, rows(m), skip_zero_advantage=True).loss + w.sum()
    ),
    "t2t": lambda x, w, t, m: (
        rlkern.t2t_grpo_loss(x, w, t, m, m[:, 1], t[:, 0] % 2, max_length=99).loss
    ),
    "dpo": lambda x, w, t, m: (
        rlkern.dpo_loss(x, w, t, m, rows(m), normalizer=5, memory_budget=BUDGET).loss
    ),
    "sft": lambda x, w, t, m: rlkern.sft_loss(x, w, t, m, memory_budget=BUDGET).loss,
    "own": lambda x, w, t, m: (
        rlkern.fused_loss(lambda logp: logp.sum(1).logsumexp(0), x, w, t, m, unit="batch").loss
    ),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_one_graph_serves_every_length(call):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, fullgraph=True, backend=counter)
    for length in (17, 23, 64, 80):
        inputs = batch(4, length)
        ours = compiled(*inputs)
        torch.testing.assert_close(
            [ours.detach(), *torch.autograd.grad(ours, inputs[:2])],
            with_grads(call(*inputs), inputs[:2]),
            rtol=1e-4,
            atol=1e-4,
        )
    assert counter.frame_count <= 2  # the first is static, and the second takes any length


def test_inductor_keeps_three_matmuls_and_takes_new_settings(monkeypatch):
    module = rlkern.GRPOLoss(memory_budget=BUDGET)

    def call(x, w, t, m, epsilon):
        return module(
            x, w, t, m, rows(m), old_logprobs=-5.0 * m, epsilon=epsilon, temperature=1 + epsilon
        ).loss

    compiled, inputs, projected, project = (
        torch.compile(call, fullgraph=True),
        batch(),
        [],
        matmuls.project,
    )
    monkeypatch.setattr(
        matmuls, "project", lambda x, *rest: projected.append(len(x)) or project(x, *rest)
    )
    for epsilon in (0.2, 0.1, 0.3):
        projected.clear()
        ours = torch.autograd.grad(compiled(*inputs, epsilon), inputs[:2])
        assert sum(projected) == inputs[3].sum()
        torch.testing.assert_close(ours, torch.autograd.grad(call(*inputs, epsilon), inputs[:2]))


def test_bad_targets_still_raise():
    hidden, weight, targets, mask = batch()
    for name in ("grpo", "logits"):
        with pytest.raises((ValueError, RuntimeError), match="targets"):
            torch.compile(CALLS[name], fullgraph=True, backend="aot_eager")(
                hidden, weight, targets + 131, mask
            )


def test_opcheck():
    """On the arguments that real calls pass, for each operator and each task."""
    seen = {}

    class Record(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "rlkern":
                seen[func, args[2] if func is torch.ops.rlkern.head.default else ""] = args
            return func(*args, **(kwargs or {}))

    with pytest.MonkeyPatch.context() as patch, Record():
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        for name in ("linear", "logits", "support", "grpo", "dpo"):
            CALLS[name](*batch()).backward()
    assert len(seen) == 8
    for (operator, _), args in seen.items():
        detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        assert set(torch.library.opcheck(operator, detached).values()) == {"SUCCESS"}
