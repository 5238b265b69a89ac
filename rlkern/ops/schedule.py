"""When gradients are formed, so that a call takes the fewest products.

*Deferred* (`scores`): the loss is not known in forward. A frozen head keeps dlogp/dX; otherwise
the chunk that fits the budget is kept, and backward recomputes the rest.

*Early* (`loss`): the objective is evaluated while each chunk is alive, and backward only scales
the finished gradients. It is always evaluated on the whole batch, with 0 for log-probs that are
still to come, which is right as long as it is a sum over units that no chunk boundary cuts.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlkern.ops.call import Call, Inputs
from rlkern.ops.sweep import Gradients, Needs, Sweep

Metrics = dict[str, Tensor]
Objective = Callable[[Tensor, Tensor], tuple[Tensor, Metrics]]
Upstream = tuple[Tensor, Tensor | None]  # dLoss/dlogprob and dLoss/dentropy


def needs_of(inputs: Inputs) -> Needs:
    tracked = torch.is_grad_enabled()
    return [tracked and tensor is not None and tensor.requires_grad for tensor in inputs]


def deferred_gradients(sweep: Sweep, needs: Needs, upstream: Upstream) -> list[Tensor | None]:
    grads = sweep.new_gradients(needs, final=True)
    sweep.backward(sweep.plan.chunks, *upstream, grads)
    sweep.release()
    return grads.finish()


def early_gradients(
    sweep: Sweep, needs: Needs, entropy_grad: bool, derive: Callable[[Tensor, Tensor], Upstream]
) -> tuple[Gradients, Upstream]:
    """Scores every chunk. Returns the gradients, and the derivatives that they came from."""
    grads, used = sweep.new_gradients(needs, final=False), torch.zeros_like(sweep.scores)
    for group in sweep.plan.groups:
        live = group[0].start < sweep.plan.live
        sweep.forward(group, sweep.form(entropy_grad) if live else "none")
        if live:
            upstream = derive(*sweep.results())
            sweep.backward(group, *upstream, grads)
            at = sweep.positions(slice(group[0].start, group[-1].stop))
            for row, derivative in zip(used, upstream, strict=True):
                if derivative is not None:
                    row[at] = derivative.reshape(-1)[at]
    sweep.release()
    return grads, (used[0], used[1] if entropy_grad else None)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sweep: Sweep, entropy_grad: bool, *inputs: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        needs, chunks = ctx.needs_input_grad[2:], sweep.plan.chunks
        ctx.save_for_backward(*inputs, sweep.call.targets, sweep.call.mask)
        ctx.set_materialize_grads(False)
        ctx.sweep, ctx.call, ctx.jacobian = sweep, sweep.call, None
        frozen = not any(needs[1:]) and sweep.form(False) == "factored"
        if frozen and not (entropy_grad and len(chunks) == 1):
            jacobian, ones = sweep.new_gradients(needs, final=False), torch.ones_like(sweep.scores[0])
            for chunk in chunks:
                sweep.forward([chunk], "factored")
                sweep.backward([chunk], ones, None, jacobian)
            sweep.release()
            ctx.jacobian = jacobian
        else:
            sweep.forward(chunks, sweep.form(entropy_grad))
        logprobs, entropy = sweep.results()
        if not entropy_grad:
            ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None) -> Any:
        inputs, scored = Inputs(*ctx.saved_tensors[:3]), ctx.call.scored
        # What forward kept is used up here. A second backward starts again from the inputs.
        sweep, jacobian, ctx.sweep, ctx.jacobian = ctx.sweep, ctx.jacobian, None, None
        sweep = sweep or Sweep(inputs, ctx.call)
        if logprob_grad is None:
            logprob_grad = torch.zeros_like(scored, dtype=sweep.wide)
        if jacobian and entropy_grad is None:
            return None, None, *jacobian.finish(logprob_grad.where(scored, 0).reshape(-1, 1))
        upstream = logprob_grad, entropy_grad
        return None, None, *deferred_gradients(sweep, ctx.needs_input_grad[2:], upstream)


class _Early(torch.autograd.Function):
    """Attaches gradients that are already formed to the loss `value`."""

    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        grads: Gradients,
        derivatives: Upstream,
        separable: Tensor | None,
        value: Tensor,
        *inputs: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(*inputs, call.targets, call.mask)
        ctx.call, ctx.grads, ctx.derivatives, ctx.separable = call, grads, derivatives, separable
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        inputs = Inputs(*ctx.saved_tensors[:3])
        grads, ctx.grads = ctx.grads, None
        if ctx.separable is not None and not ctx.separable:
            grads = None
            warnings.warn(
                f"fused_loss: the objective is not a sum over each {ctx.call.unit}, so its "
                "gradients were computed again. Pass a larger unit to save that work.",
                stacklevel=1,
            )
        if grads:
            return None, None, None, None, upstream, *grads.finish(upstream)
        g, h = ctx.derivatives
        scaled = g * upstream, None if h is None else h * upstream
        results = deferred_gradients(Sweep(inputs, ctx.call), ctx.needs_input_grad[5:], scaled)
        return None, None, None, None, upstream, *results


def _deferred(sweep: Sweep, inputs: Inputs, entropy_grad: bool) -> tuple[Tensor, Tensor]:
    if any(needs_of(inputs)):
        return _Deferred.apply(sweep, entropy_grad, *inputs)
    sweep.forward(sweep.plan.chunks, "none")
    return sweep.results()


def scores(inputs: Inputs, call: Call, *, entropy_grad: bool) -> tuple[Tensor, Tensor]:
    return _deferred(Sweep(inputs, call), inputs, entropy_grad)


def loss(
    objective: Objective, inputs: Inputs, call: Call, *, entropy_grad: bool, trusted: bool
) -> tuple[Tensor, Tensor, Metrics]:
    """Returns the loss, log-probs and metrics. An objective that is not `trusted` is checked."""
    needs = needs_of(inputs)
    sweep = Sweep(inputs, call, balance=call.unit != "batch")
    frozen = not any(needs[1:]) and not entropy_grad
    # fp16 gradients must wait for the loss scale, which arrives in backward.
    must_wait = sweep.dtype == torch.float16 or call.unit == "batch"
    if not any(needs) or frozen or must_wait or len(sweep.plan.chunks) <= 1:
        logprobs, entropy = _deferred(sweep, inputs, entropy_grad)
        value, metrics = objective(logprobs, entropy)
        return value, logprobs.detach(), metrics

    def derive(logprobs: Tensor, entropy: Tensor) -> Upstream:
        value = objective(logprobs.requires_grad_(), entropy.requires_grad_(entropy_grad))[0]
        leaves = [logprobs, entropy][: 1 + entropy_grad]
        # A loss that ignores its input is constant in it, which is not an error.
        value = value if value.requires_grad else value.detach().requires_grad_()
        found = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
        g, *h = (derivative.detach().where(call.scored, 0) for derivative in found)
        return g, h[0] if h else None

    grads, used = early_gradients(sweep, needs, entropy_grad, derive)
    separable = None
    if not trusted:
        actual = derive(*sweep.results())
        pairs = [(a, b) for a, b in zip(actual, used, strict=True) if a is not None]
        separable, used = torch.stack([(a.reshape(-1) == b).all() for a, b in pairs]).all(), actual
    logprobs, entropy = sweep.results()
    # This evaluation also links the loss to any other trainable tensor in the objective.
    value, metrics = objective(logprobs, entropy)
    return _Early.apply(call, grads, used, separable, value, *inputs), logprobs, metrics
