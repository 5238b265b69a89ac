"""`sft_loss` and the clipped `grpo_loss` in about nine launches, where the tuner has allowed it.

The chunks and the matmuls are the usual loop's. What is left of a call is a few numbers a token,
which PyTorch takes dozens of launches over and `triton_token_loss` two.
"""

import torch
from torch import Tensor

from rlkern.head.arguments import Arguments, check_normalizer, with_scored
from rlkern.head.autograd import Early, Metrics, needs_of
from rlkern.head.checks import can_read, read_checked
from rlkern.head.chunks import faults_of
from rlkern.head.loop import ChunkLoop
from rlkern.kernels.head import routes
from rlkern.kernels.head.contract import Rows
from rlkern.kernels.head.gradients import Inputs
from rlkern.objectives.settings import PolicySettings

_UNSOUND = "rlkern: targets must be ids or -100, mask 0 or 1, and num_tokens the scored count"


def serves(inputs: Inputs, args: Arguments, support: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or support is not None or args.shard:
        return False
    shape = routes.Shape.of(inputs, args.dtype, args.transform)
    route = routes.choose(args.backend, inputs.hidden.device, args.dtype, shape)
    return route.tokens and args.dtype != torch.float16 and len(inputs.hidden) > 0


def _counted(args: Arguments, vocab: int, counts: Tensor) -> tuple[int, int, bool]:
    """The rows to score, those with a gradient, and whether some may be holes: as `cut_chunks`."""
    given, readable = args.num_tokens, can_read(counts)
    packed = args.mask is None and args.targets.dim() == 1 and not (readable or args.skip_dead)
    if readable or (given is None and not packed):
        count, live, sound = counts.tolist()
        if not sound:
            read_checked(faults_of(with_scored(args), vocab))
        if given is None:
            return live if args.skip_dead else count, live, False
    else:
        torch._assert_async(counts[2], _UNSOUND)
    count = args.targets.numel() if given is None else given
    return count, count, given is None


def loss(
    inputs: Inputs,
    args: Arguments,
    normalizer: float | Tensor | None,
    policy: PolicySettings | None = None,
    constants: tuple[Tensor | None, ...] = (None,) * 4,
) -> tuple[Tensor, Tensor, Metrics]:
    """As `schedule.loss`. `constants` are a policy's advantages, weights, old and ref log-probs.

    They may hold anything where no token is scored, and the first two may be [B, 1].
    """
    from rlkern.kernels.losses import triton_token_loss as kernels
    from rlkern.kernels.triton_launch import launch

    check_normalizer(normalizer, args)
    settings, targets, vocab = policy or PolicySettings(), args.targets, len(inputs.weight)
    total, length = targets.numel(), targets.shape[-1]
    mask, advantages, weights, old, ref = (
        None if tensor is None else tensor.contiguous() for tensor in (args.mask, *constants)
    )
    spans = [1 if tensor is None else total // tensor.numel() for tensor in (advantages, weights)]
    counts, positions, ordered, scored_before = map(targets.new_empty, (3, total, total, total + 1))
    logprobs, sums = (targets.new_empty(size, dtype=torch.float32) for size in (targets.shape, 8))

    # With a KL term, or with no count of the live rows on the host, every scored row is live.
    deciding = None if settings.beta or args.num_tokens is not None else advantages
    batch = (targets.contiguous(), mask, deciding, spans[0], total, vocab)
    expected = -1 if args.num_tokens is None else args.num_tokens
    outputs = (counts, positions, ordered, scored_before, logprobs, sums)
    launch(kernels.order_kernel, 1, *batch, expected, outputs, num_warps=8)
    count, live, holes = _counted(args, vocab, counts)
    args = args._replace(order=(Rows(positions[:count], ordered[:count], holes), live))

    if normalizer is None:
        normalizer = len(targets) if settings.counts_sequences else counts[0]
    scale, tokens = 1 / (settings.max_length or 1), counts[int(args.skip_dead)]
    if not (isinstance(normalizer, Tensor) and normalizer.device == targets.device):
        scale, normalizer = scale / (float(normalizer) or 1), None
    bounds = (*settings.log_bounds(), float(settings.beta))
    terms = (advantages, spans[0], weights, spans[1], old, ref, bounds)
    row_means = scored_before if settings.loss_type == "grpo" else None
    reduction = (row_means, length, scale, normalizer, tokens, logprobs, sums)

    loop, needs = ChunkLoop(inputs, args, balance=True), needs_of(inputs)
    derivatives = sums.new_empty(count)
    # A frozen head's one chunk is not worth keeping for backward: dX is far smaller.
    early = any(needs) and (len(loop.chunks) > 1 or not any(needs[1:]))
    grads = loop.new_gradients(needs, final=False) if early else None
    for chunk in loop.chunks:
        stats = loop.score(chunk, loop.form if any(needs) and chunk.start < live else "none").stats
        rows = (stats, ordered[chunk], positions[chunk], derivatives[chunk], len(stats))
        launch(kernels.objective_kernel, 1, *rows, *terms, *reduction, num_warps=8)
        if grads:
            loop.backward([chunk], derivatives, None, grads)
    metrics = dict(zip(kernels.SUMS if policy else kernels.SUMS[:2], sums.unbind(), strict=False))
    if ref is None:
        metrics.pop("kl", None)
    value = Early.apply(
        args, grads or loop, (derivatives, None), None, metrics.pop("loss"), *inputs
    )
    return value, logprobs, metrics | {"num_tokens": tokens}
