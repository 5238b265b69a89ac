"""`accumulate_grad=True` adds dW straight into `.grad`, or else changes nothing.

DDP and FSDP2 are in tests/integrations/layouts.py.
"""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rlkern
from rlkern.kernels.head import routes
from tests import oracle
from tests.oracle import Watch, assert_near, batch, budget, doubles

pytestmark = pytest.mark.usefixtures("triton_device")


class Step:
    """A head that already has a gradient, and the float64 dW of `loss`."""

    def __init__(self, rows):
        self.hidden, self.weight, self.targets, self.mask = batch(2, 3)
        self.weight.grad = torch.randn_like(self.weight) / 10
        self.before, self.limit = self.weight.grad.double(), budget(rows, self.weight)
        exact = doubles(self.hidden, self.weight)
        value = -oracle.scores(*exact, self.targets, self.mask)[0].sum() / self.mask.sum()
        self.hidden_grad, self.grad = torch.autograd.grad(value, exact)

    def loss(self, hidden=None, weight=None):
        given = [
            self.hidden if hidden is None else hidden,
            self.weight if weight is None else weight,
        ]
        options = {"memory_budget": self.limit, "accumulate_grad": True}
        return rlkern.sft_loss(*given, self.targets, self.mask, **options).loss

    def assert_added(self, times):
        assert_near([self.weight.grad], [self.before + times * self.grad], 1e-5)


@pytest.fixture(params=[100, 1], ids=["one chunk", "several"])
def step(request, triton_device):
    return Step(request.param)


@pytest.mark.parametrize("tokens", [False, True])
def test_autograd_is_handed_no_dw_and_a_scaled_or_second_backward_adds_up(
    step, tokens, monkeypatch
):
    stock, handed, memory = routes.choose, [], step.weight.grad
    monkeypatch.setattr(routes, "choose", lambda *given: stock(*given)._replace(tokens=tokens))
    loss = step.loss()
    node = torch.autograd.graph.get_gradient_edge(step.weight).node
    node.register_hook(lambda _, grads: handed.extend(grads))  # where DDP's hook is
    (loss * 0.25).backward(retain_graph=True)
    step.assert_added(0.25)
    (loss * -3).backward()
    step.assert_added(-2.75)
    assert_near([step.hidden.grad], [-2.75 * step.hidden_grad])
    assert handed == [None, None] and step.weight.grad is memory


CALLS = {
    "grpo": lambda *a, **k: rlkern.grpo_loss(*a, torch.ones(4), entropy_coef=0.1, **k).loss,
    "dead": lambda *a, **k: rlkern.grpo_loss(*a, torch.zeros(4), **k).loss,
    "dpo": lambda *a, **k: rlkern.dpo_loss(*a, torch.zeros(4), **k).loss,
    "own": lambda *a, **k: rlkern.fused_loss(lambda logp: logp.exp().sum(), *a, **k).loss,
    "distill": lambda x, w, _, mask, **k: rlkern.distill_loss(x, w, -x, w, mask, **k).loss,
    "logprobs": lambda *a, **k: rlkern.linear_logprobs(*a[:3], **k).logprobs.sum(),
    "ids": lambda x, w, ids, _, **k: rlkern.linear_logprobs_at(x, w, ids[..., None], **k).sum(),
    "support": lambda *a, **k: (
        rlkern.sft_loss(*a, support=torch.stack([a[2], a[2] // 2], -1), **k).loss
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("rows", [7, 100])
def test_every_function_gives_autograds_sum(call, rows):
    hidden, weight, targets, mask = batch()
    leaves, found = [hidden, weight, torch.randn(131, requires_grad=True)], []
    for asked in (False, True):
        for leaf in leaves:
            leaf.grad = None
        options = {"bias": leaves[2], "memory_budget": budget(rows, weight)}
        for scale in (1, 0.5):  # the first finds no `.grad`
            (
                call(hidden, weight, targets, mask, **options, accumulate_grad=asked) * scale
            ).backward()
        found.append([leaf.grad for leaf in leaves])
    torch.testing.assert_close(*found)


def test_one_chunk_allocates_no_dw():
    step = Step(100)
    with Watch() as watch:
        step.loss().backward()
    assert max(watch.sizes) < step.weight.nbytes


def test_a_loss_that_is_never_backpropagated(step):
    step.loss()
    assert torch.equal(step.weight.grad.double(), step.before)


def test_autograd_grad_and_chosen_inputs_leave_it_alone(step):
    assert_near(torch.autograd.grad(step.loss(), step.weight), [step.grad])
    torch.autograd.grad(step.loss(), step.hidden)
    step.loss().backward(inputs=[step.hidden])
    assert torch.equal(step.weight.grad.double(), step.before)
    step.loss().backward(inputs=[step.weight])
    step.assert_added(1)


@pytest.mark.parametrize("kind", ["tensor", "node"])
def test_a_hook_that_changes_the_gradient_gets_it(step, kind):
    loss = step.loss()
    if kind == "tensor":
        step.weight.register_hook(lambda grad: 2 * grad)
    else:
        node = torch.autograd.graph.get_gradient_edge(step.weight).node
        node.register_prehook(lambda grads: (2 * grads[0],))
    loss.backward()
    step.assert_added(2)


def test_an_optimiser_in_backward_is_called(step):
    seen = []
    step.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    step.loss().backward()
    assert_near(seen, [step.before + step.grad])


def test_tied_embeddings(step):
    ids, exact = torch.randint(131, (2, 3)), doubles(step.weight)[0]
    step.loss(hidden=step.weight[ids]).backward()
    value = -oracle.scores(exact[ids], exact, step.targets, step.mask)[0].sum() / step.mask.sum()
    assert_near([step.weight.grad], [step.before + torch.autograd.grad(value, exact)[0]])


def test_a_weight_that_is_computed(step):
    computed = step.weight + 0
    computed.retain_grad()
    computed.grad = torch.zeros_like(computed)
    step.loss(weight=computed).backward()
    step.assert_added(1)


@pytest.mark.parametrize("change", ["dropped", "replaced", "transposed", "sparse", "frozen"])
def test_grad_is_looked_at_in_backward(step, change):
    loss, old = step.loss(), step.weight.grad
    new = {"replaced": old.clone(), "transposed": old.T.contiguous().T, "sparse": old.to_sparse()}
    step.weight.grad = old if change == "frozen" else new.get(change)
    step.weight.requires_grad_(change != "frozen")
    loss.backward()
    assert torch.equal(old.double(), step.before)
    step.before *= change != "dropped"
    step.assert_added(change != "frozen")


def test_a_bf16_grad_is_left_to_autograd():
    found = []
    for asked in (False, True):
        torch.manual_seed(0)
        hidden, weight, targets, mask = batch(dtype=torch.bfloat16)
        weight.grad = torch.randn_like(weight) / 10
        rlkern.sft_loss(hidden, weight, targets, mask, accumulate_grad=asked).loss.backward()
        found.append(weight.grad)
    assert torch.equal(*found)


def test_autocast(step, narrow_matmuls):
    with torch.autocast(step.hidden.device.type, torch.bfloat16):
        loss = step.loss()
    loss.backward()
    assert_near([step.weight.grad - step.before], [step.grad], 2**-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_adds_once(step, reentrant):
    checkpoint(step.loss, step.hidden, use_reentrant=reentrant).backward()
    step.assert_added(1)


@pytest.mark.parametrize("part", ["forward", "backward"])
def test_torch_compile(part):
    step = Step(100)
    torch.compiler.reset()
    if part == "forward":
        torch.compile(step.loss, fullgraph=True, backend="aot_eager")().backward()
    else:
        loss = step.loss()
        with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
            loss.backward()
    step.assert_added(1)
