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

from rlkern.head.arguments import Call, Inputs
from rlkern.head.gradients import Gradients, Needs
from rlkern.head.loop import Sweep
from rlkern.kernels.tensors import score_dtype

Metrics = dict[str, Tensor]
Objective = Callable[[Tensor, Tensor | None], tuple[Tensor, Metrics]]
Upstream = tuple[Tensor, Tensor | None]  # dLoss/dlogprob and dLoss/dentropy


def needs_of(inputs: Inputs) -> Needs:
    tracked = torch.is_grad_enabled()
    return [tracked and tensor is not None and tensor.requires_grad for tensor in inputs]


def deferred_gradients(sweep: Sweep, needs: Needs, upstream: Upstream) -> list[Tensor | None]:
    grads = sweep.new_gradients(needs, final=True)
    sweep.backward(sweep.plan.chunks, *upstream, grads)
    sweep.release()
    return grads.finish()


def _derive(objective: Objective, sweep: Sweep) -> Upstream:
    """The objective's derivatives at the scores so far."""
    # Leaving inference mode also turns autograd back on inside an operator.
    with torch.inference_mode(False), torch.enable_grad():
        results = sweep.results()
        leaves = [tensor.requires_grad_() for tensor in results[: 1 + sweep.call.entropy_grad]]
        value = objective(*results)[0]
        # A loss that ignores its input is constant in it, which is not an error.
        value = value if value.requires_grad else value.detach().requires_grad_()
        found = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
    g, *h = (derivative.detach().where(sweep.call.scored, 0).flatten() for derivative in found)
    return g, h[0] if h else None


def early_gradients(objective: Objective, sweep: Sweep, needs: Needs) -> tuple[Gradients, Upstream]:
    """Scores every chunk. Returns the gradients, and the derivatives that they came from."""
    grads, used = sweep.new_gradients(needs, final=False), torch.zeros_like(sweep.scores)
    for group in sweep.plan.groups:
        live = group[0].start < sweep.plan.live
        sweep.forward(group, sweep.form if live else "none")
        if live:
            upstream = _derive(objective, sweep)
            sweep.backward(group, *upstream, grads)
            at = sweep.positions(slice(group[0].start, group[-1].stop))
            for row, derivative in zip(used, upstream, strict=True):
                if derivative is not None:
                    row[at] = derivative[at]
    sweep.release()
    return grads, (used[0], used[1] if sweep.call.entropy_grad else None)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sweep: Sweep, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
        needs, chunks, call = ctx.needs_input_grad[1:], sweep.plan.chunks, sweep.call
        frozen, jacobian = not any(needs[1:]) and sweep.can_factor, None
        if frozen and not (call.entropy_grad and len(chunks) == 1):
            grads, ones = sweep.new_gradients(needs, final=False), torch.ones_like(sweep.scores[0])
            for chunk in chunks:
                sweep.forward([chunk], "factored")
                sweep.backward([chunk], ones, None, grads)
            sweep.release()
            jacobian = grads.sums()[0]
        else:
            sweep.forward(chunks, sweep.form)
        ctx.save_for_backward(*inputs, jacobian, call.targets, call.mask)
        ctx.set_materialize_grads(False)
        ctx.sweep, ctx.call = sweep, call
        logprobs, entropy = sweep.results()
        if not call.entropy_grad:
            ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None) -> Any:
        hidden, weight, bias, jacobian, *_ = ctx.saved_tensors
        # The kept chunk is used up here. A second backward starts again from the inputs.
        sweep, ctx.sweep, scored = ctx.sweep, None, ctx.call.scored
        if logprob_grad is None:
            logprob_grad = torch.zeros_like(scored, dtype=score_dtype(hidden.dtype))
        if jacobian is not None and entropy_grad is None:
            scale = logprob_grad.where(scored, 0).reshape(-1, 1)
            return None, torch.mul(jacobian, scale, out=torch.empty_like(hidden)), None, None
        sweep, upstream = (
            sweep or Sweep(Inputs(hidden, weight, bias), ctx.call),
            (logprob_grad, entropy_grad),
        )
        return None, *deferred_gradients(sweep, ctx.needs_input_grad[1:], upstream)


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
        # The sums are scaled in place and handed over. A second backward forms them again.
        grads, ctx.grads = ctx.grads, None
        if ctx.separable is not None and not ctx.separable:
            grads = None
            warnings.warn(
                f"fused_loss: the objective is not a sum over each {ctx.call.unit}, so its "
                "gradients were computed again. Pass a larger unit to save that work.",
                stacklevel=1,
            )
        if grads is None:
            sweep = Sweep(inputs, ctx.call, balance=True)
            grads = sweep.new_gradients(ctx.needs_input_grad[5:], final=False)
            g, h = ctx.derivatives
            sweep.backward(sweep.plan.chunks, g, h, grads)
            sweep.release()
        return None, None, None, None, upstream, *grads.finish(upstream)


def _deferred(sweep: Sweep, inputs: Inputs) -> tuple[Tensor, Tensor]:
    if any(needs_of(inputs)):
        return _Deferred.apply(sweep, *inputs)
    sweep.forward(sweep.plan.chunks, "none")
    return sweep.results()


def scores(inputs: Inputs, call: Call) -> tuple[Tensor, Tensor]:
    return _deferred(Sweep(inputs, call), inputs)


def loss(
    objective: Objective, inputs: Inputs, call: Call, *, trusted: bool
) -> tuple[Tensor, Tensor, Metrics]:
    """Returns the loss, log-probs and metrics. An objective that is not `trusted` is checked."""
    needs = needs_of(inputs)
    sweep = Sweep(inputs, call, balance=call.unit != "batch")
    frozen = not any(needs[1:]) and sweep.form == "factored"
    # fp16 gradients must wait for the loss scale, which arrives in backward.
    must_wait = sweep.dtype == torch.float16 or call.unit == "batch"
    if not any(needs) or frozen or must_wait or len(sweep.plan.chunks) <= 1:
        logprobs, entropy = _deferred(sweep, inputs)
        value, metrics = objective(logprobs, entropy)
        return value, logprobs.detach(), metrics

    grads, used = early_gradients(objective, sweep, needs)
    separable = None
    if not trusted:
        actual = _derive(objective, sweep)
        same = [
            a.eq(b).all()
            for a, b in zip(actual, used, strict=True)
            if a is not None and b is not None
        ]
        separable, used = torch.stack(same).all(), actual
    logprobs, entropy = sweep.results()
    # This evaluation also links the loss to any other trainable tensor in the objective.
    value, metrics = objective(logprobs, entropy)
    return _Early.apply(call, grads, used, separable, value, *inputs), logprobs, metrics
