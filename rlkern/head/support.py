"""Log-probs under a softmax over each token's own few ids, with no dense matmul."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding

from rlkern.head.arguments import Arguments
from rlkern.head.checks import Fault, check_tensor, check_unsynced, checker, token_faults
from rlkern.head.logits import LogitScores
from rlkern.head.opaque import opaque
from rlkern.kernels import support as support_kernels
from rlkern.kernels.head.gradients import Inputs
from rlkern.kernels.tensors import score_dtype
from rlkern.options import InputError


@opaque(lambda hidden, weight, ids, _: hidden.new_empty(ids.shape, dtype=score_dtype(hidden.dtype)))
def support_logits(hidden: Tensor, weight: Tensor, ids: Tensor, backend: str) -> Tensor:
    return support_kernels.select(backend, hidden.device, hidden.dtype).dots(hidden, weight, ids)


@opaque(
    lambda source, index, _, offsets, dtype, __: source.new_empty(
        offsets.shape[0] - 1, source.shape[1], dtype=dtype
    )
)
def support_sums(
    source: Tensor,
    index: Tensor,
    coefficients: Tensor,
    offsets: Tensor,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    kernels = support_kernels.select(backend, source.device, source.dtype)
    return kernels.bag_sums(source, index, coefficients, offsets, dtype)


class _SupportLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(hidden, weight, ids)
        ctx.backend = backend
        return support_logits(hidden, weight, ids, backend)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        hidden, weight, ids = ctx.saved_tensors
        (count, size), flat, grads = ids.shape, ids.flatten(), upstream.flatten().contiguous()
        hidden_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            starts = torch.arange(count + 1, device=ids.device) * size
            hidden_grad = support_sums(weight, flat, grads, starts, hidden.dtype, ctx.backend)
        if ctx.needs_input_grad[1]:
            # Sorting by id gives each row of dW to one sum, in a fixed order. Padding has no
            # gradient, and is spread over all ids so that it makes no sum long.
            vocab = weight.shape[0]
            spread = torch.arange(flat.shape[0], device=ids.device) % vocab
            ordered, order = flat.where(flat >= 0, spread).sort(stable=True)
            starts = torch.searchsorted(ordered, torch.arange(vocab + 1, device=ids.device))
            rows = order // size
            weight_grad = support_sums(
                hidden, rows, grads[order], starts, weight.dtype, ctx.backend
            )
        return hidden_grad, weight_grad, None, None


def checked_ids(name: str, ids: Tensor, scored: Tensor, vocab: int) -> tuple[Tensor, Fault]:
    """Several ids a token, with -1 for any that must not be read; and the fault to check."""
    check_tensor(name, ids, device=scored.device, kind="integer")
    if ids.shape[:-1] != scored.shape or ids.shape[-1] == 0:
        wanted = f"{[*scored.shape, 'K']} with K of 1 or more"
        raise InputError(f"{name} must have shape {wanted}, not {list(ids.shape)}")
    ids = ids.long()
    outside = scored[..., None] & ((ids < -1) | (ids >= vocab))
    fault = Fault(outside, ids, name, "must be an id in the vocabulary, or -1")
    return ids.where(scored[..., None] & ~outside, -1), fault


def allowed_ids(
    support: Tensor, targets: Tensor, scored: Tensor, vocab: int
) -> tuple[Tensor, list[Fault]]:
    """Each token's distinct ids, [N, K], with -1 for the rest; and the faults to check."""
    given, outside = checked_ids("support", support, scored, vocab)
    absent = scored & (support != targets[..., None]).all(-1)
    ids = given.flatten(0, -2).contiguous().sort().values
    ids[:, 1:] = ids[:, 1:].masked_fill(ids[:, 1:] == ids[:, :-1], -1)
    return ids, [
        outside,
        Fault(absent, targets, "targets", "must be in its row of support"),
    ]


def normalize_over(
    ids: Tensor, logits: Tensor, targets: Tensor, scored: Tensor, scale: float, backend: str
) -> Tensor:
    """The targets' log-probs under softmax(scale * logits), for the [N, K] logits of `ids`."""
    columns = (ids == targets.reshape(-1, 1)).int().argmax(1).where(scored.flatten(), -1)
    logprobs, _ = LogitScores.apply(
        logits.masked_fill(ids < 0, -torch.inf), columns, scale, backend
    )
    return logprobs.view(targets.shape)


def support_logprobs(inputs: Inputs, args: Arguments, support: Tensor) -> Tensor:
    """`support` is [..., K] ids, padded with -1. An id that is listed twice counts once."""
    weight, targets, scored = inputs.weight, args.targets, args.scored
    if args.shard:
        raise InputError("support cannot be used with a sharded weight")
    ids, faults = allowed_ids(support, targets, scored, weight.shape[0])
    # With the entropy, the dense pass has already made the one host sync.
    check = check_unsynced if args.entropy_grad else checker(args.mask, targets)
    check([*token_faults(targets, args.mask, scored, weight.shape[0]), *faults])
    levels = levels_at(inputs, args, ids)
    return normalize_over(ids, levels, targets, scored, args.transform.outer, args.backend)


def levels_at(inputs: Inputs, args: Arguments, ids: Tensor) -> Tensor:
    """`Transform.level` of the logits of the [N, K] `ids`, which are -1 where there is none."""
    hidden, weight, bias = inputs
    hidden = hidden.masked_fill(~args.scored.reshape(-1, 1), 0)
    logits = _SupportLogits.apply(hidden, weight, ids, args.backend)
    if bias is not None:
        # Unlike indexing, an embedding's backward adds in a fixed order on every device.
        logits = logits + embedding(ids.clamp(min=0), bias.to(logits.dtype)[:, None])[..., 0]
    return args.transform.level(logits)
