"""The autograd functions that carry out what `schedule` chooses."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlkern.head.accumulation import open_grad
from rlkern.head.arguments import Arguments
from rlkern.head.loop import ChunkLoop
from rlkern.kernels.head.gradients import Gradients, Inputs, Needs
from rlkern.kernels.tensors import score_dtype

Metrics = dict[str, Tensor]
Objective = Callable[[Tensor, Tensor | None], tuple[Tensor, Metrics]]
Upstream = tuple[Tensor, Tensor | None]  # dLoss/dlogprob and dLoss/dentropy


def needs_of(inputs: Inputs) -> Needs:
    tracked = torch.is_grad_enabled()
    return [tracked and tensor is not None and tensor.requires_grad for tensor in inputs]


def deferred_gradients(
    loop: ChunkLoop, needs: Needs, upstream: Upstream, scale: Tensor | None = None
) -> list[Tensor | None]:
    grads = loop.new_gradients(needs, final=True)
    grads.scale = scale
    loop.backward(loop.chunks, *upstream, grads)
    loop.release()
    return grads.finish()


def _derive(objective: Objective, loop: ChunkLoop) -> Upstream:
    """The objective's derivatives at the scores so far."""
    # Leaving inference mode also turns autograd back on inside an operator.
    with torch.inference_mode(False), torch.enable_grad():
        results = loop.results()
        leaves = [tensor.requires_grad_() for tensor in results[: 1 + loop.args.entropy_grad]]
        value = objective(*results)[0]
        # A loss that ignores its input is constant in it, which is not an error.
        value = value if value.requires_grad else value.detach().requires_grad_()
        found = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
    upstream = [grad.detach().where(loop.args.scored, 0).flatten() for grad in found]
    return upstream[0], upstream[1] if loop.args.entropy_grad else None


def early_gradients(
    objective: Objective, loop: ChunkLoop, needs: Needs
) -> tuple[Gradients, Upstream]:
    """Scores every chunk. Returns the gradients, and the derivatives that they came from."""
    grads, used = (
        loop.new_gradients(needs, final=False),
        loop.outputs.new_zeros(2, loop.outputs.shape[1]),
    )
    for group in loop.layout.groups:
        live = group[0].start < loop.layout.live
        loop.forward(group, loop.form if live else "none")
        if live:
            upstream = _derive(objective, loop)
            loop.backward(group, *upstream, grads)
            at = loop.layout.positions(slice(group[0].start, group[-1].stop))
            for row, derivative in zip(used, upstream, strict=True):
                if derivative is not None:
                    row[at] = derivative[at]
    loop.release()
    return grads, (used[0], used[1] if loop.args.entropy_grad else None)


class Deferred(torch.autograd.Function):
    """The loop's outputs. With `jacobian`, forward also forms dlogp/dX, for a frozen head."""

    @staticmethod
    def forward(
        ctx: Any, loop: ChunkLoop, jacobian: bool, *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        args, per_token = loop.args, None
        if jacobian:
            grads = loop.new_gradients(ctx.needs_input_grad[2:], final=False)
            ones = torch.ones_like(loop.outputs[0])
            for chunk in loop.chunks:
                loop.forward([chunk], loop.form)
                loop.backward([chunk], ones, None, grads)
            loop.release()
            per_token = grads.sums()[0]
        else:
            loop.forward(loop.chunks, loop.form)
        ctx.save_for_backward(*inputs, per_token, args.targets, args.mask)
        ctx.set_materialize_grads(False)
        ctx.loop, ctx.args = loop, args
        outputs = loop.results()
        ctx.mark_non_differentiable(*outputs[1 + args.entropy_grad :])
        return outputs

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None = None, *unused: None
    ) -> Any:
        hidden, weight, bias, jacobian, *_ = ctx.saved_tensors
        # The kept chunk is used up here. A second backward starts again from the inputs.
        loop, ctx.loop, scored = ctx.loop, None, ctx.args.scored
        if logprob_grad is None:
            logprob_grad = torch.zeros_like(scored, dtype=score_dtype(hidden.dtype))
        if jacobian is not None and entropy_grad is None:
            scale = logprob_grad.where(scored, 0).reshape(-1, 1)
            return None, None, torch.mul(jacobian, scale, out=torch.empty_like(hidden)), None, None
        loop = loop or ChunkLoop(Inputs(hidden, weight, bias), ctx.args)
        grads = deferred_gradients(loop, ctx.needs_input_grad[2:], (logprob_grad, entropy_grad))
        return None, None, *grads


class Early(torch.autograd.Function):
    """Attaches gradients to the loss `value`: formed ones, or those of `token_loss`'s one chunk."""

    @staticmethod
    def forward(
        ctx: Any,
        args: Arguments,
        grads: Gradients | ChunkLoop,
        derivatives: Upstream,
        separable: Tensor | None,
        value: Tensor,
        *inputs: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(*inputs, args.targets, args.mask)
        ctx.args, ctx.grads, ctx.derivatives, ctx.separable = args, grads, derivatives, separable
        return value.detach() if args.order else value.clone()  # a graph may have saved it

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        inputs = Inputs(*ctx.saved_tensors[:3])
        # The sums are scaled in place and handed over. A second backward forms them again.
        grads, ctx.grads = ctx.grads, None
        needs = ctx.needs_input_grad[5:]
        if isinstance(grads, ChunkLoop):
            return *[None] * 5, *deferred_gradients(grads, needs, ctx.derivatives, upstream)
        if ctx.separable is not None and not ctx.separable:
            grads = None
            warnings.warn(
                f"fused_loss: the objective is not a sum over each {ctx.args.unit}, so its "
                "gradients were computed again. Pass a larger unit to save that work.",
                stacklevel=1,
            )
        if grads is None:
            loop = ChunkLoop(inputs, ctx.args, balance=True)
            grads = loop.new_gradients(needs, final=False)
            logprob_grad, entropy_grad = ctx.derivatives
            loop.backward(loop.chunks, logprob_grad, entropy_grad, grads)
            loop.release()
        return (
            None,
            None,
            None,
            None,
            upstream,
            *grads.finish(upstream, open_grad(ctx.args.accumulating)),
        )


def early_loss(
    objective: Objective, loop: ChunkLoop, inputs: Inputs, *, trusted: bool
) -> tuple[Tensor, Tensor, Metrics]:
    """Returns the loss, log-probs and metrics. An objective that is not `trusted` is checked."""
    grads, used = early_gradients(objective, loop, needs_of(inputs))
    separable = None
    if not trusted:
        actual = _derive(objective, loop)
        pairs = zip(actual, used, strict=True)
        same = [a.eq(b).all() for a, b in pairs if a is not None and b is not None]
        separable, used = torch.stack(same).all(), actual
    logprobs, *others = loop.results()
    # This evaluation also links the loss to any other trainable tensor in the objective.
    value, metrics = objective(logprobs, *others)
    return Early.apply(loop.args, grads, used, separable, value, *inputs), logprobs, metrics
