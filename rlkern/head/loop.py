"""The one chunk loop: the order in which chunks are scored, and the memory that they share."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from rlkern.head.accumulation import open_grad
from rlkern.head.arguments import Arguments
from rlkern.head.chunks import cut_chunks
from rlkern.kernels import head
from rlkern.kernels.head.contract import Form, Rows, ScoredChunk
from rlkern.kernels.head.gradients import Gradients, Inputs, Needs
from rlkern.kernels.tensors import large_empty, score_dtype
from rlkern.options import InputError


class ChunkLoop:
    """Takes one call's tokens through a `HeadKernel`, a chunk at a time.

    Every chunk is scored in the same buffer, which is what bounds memory. So `forward` can keep
    only one chunk for `backward`, which scores any others again.
    """

    def __init__(self, inputs: Inputs, args: Arguments, *, balance: bool = False) -> None:
        hidden, weight, bias = inputs
        self.inputs = Inputs(
            hidden.detach(), weight.detach(), None if bias is None else bias.detach()
        )
        self.args, self.wide = args, score_dtype(args.dtype)
        if args.kernel and args.shard:
            raise InputError("this loss needs whole rows of logits, so weight cannot be sharded")
        settings = (args.dtype, args.transform, args.shard, args.summaries)
        self.kernel = kernel = (
            args.kernel(self.inputs)
            if args.kernel
            else head.select(args.backend, self.inputs, *settings)
        )
        # Rows are aligned for 128-bit loads. The extra line keeps them off one CPU cache set.
        self.stride = kernel.columns + -kernel.columns % 64 + (16 if hidden.is_cpu else 0)
        capacity = max(1, args.memory_budget // (self.stride * kernel.dtype.itemsize))
        self.layout = cut_chunks(args, kernel.vocab, capacity, balance=balance)
        self.chunks = [chunk for group in self.layout.groups for chunk in group]
        self.form: Form = "factored" if kernel.can_factor and not args.entropy_grad else "logits"
        self.buffer: Tensor | None = None
        self.kept: tuple[slice, ScoredChunk] | None = None

    @cached_property
    def outputs(self) -> Tensor:
        hidden = self.inputs.hidden
        return hidden.new_zeros(len(self.kernel.output_names), len(hidden), dtype=self.wide)

    def results(self) -> tuple[Tensor, ...]:
        """The kernel's outputs so far, 0 elsewhere, each in the shape of the targets."""
        return tuple(row.clone().view(self.args.targets.shape) for row in self.outputs.unbind())

    def release(self) -> None:
        self.buffer = self.kept = None

    def new_gradients(self, needs: Needs, *, final: bool) -> Gradients:
        """Sums are fp32, unless they are `final` (in backward, never scaled) and have one term."""
        terms = sum(chunk.start < self.layout.live for chunk in self.chunks)
        hidden, weight, _ = self.inputs
        direct = final and terms <= 1
        dtypes = (hidden.dtype if final else self.wide, weight.dtype if direct else self.wide)
        into = open_grad(self.args.accumulating) if final and needs[1] else None
        grads = Gradients(self.inputs, needs, (*dtypes, self.wide), self.args.backend, into)
        if grads.hidden is not None and self.layout.live < len(hidden):
            grads.hidden.zero_()
        return grads

    def forward(self, chunks: Sequence[slice], form: Form) -> None:
        """Scores `chunks`, and keeps the first of them for `backward`."""
        for chunk in reversed(chunks):
            # Only the kept chunk is used again, so the others skip writing E.
            scored = self.score(chunk, form if chunk is chunks[0] else "none")
            self.outputs[:, self.layout.positions(chunk)] = scored.outputs()

    def score(self, chunk: slice, form: Form) -> ScoredChunk:
        """Scores one chunk and keeps it, for a caller that reads its statistics itself."""
        self.kept = chunk, self._score(self.layout.rows(chunk), form, again=False)
        return self.kept[1]

    def backward(
        self,
        chunks: Sequence[slice],
        logprob_grad: Tensor,
        entropy_grad: Tensor | None,
        grads: Gradients,
    ) -> None:
        """Adds the gradients of `chunks`, given dLoss/dlogprob and dLoss/dentropy a token."""
        logprob_grad, live = logprob_grad.flatten(), self.layout.live
        entropy_grad = None if entropy_grad is None else entropy_grad.flatten()
        for chunk in chunks:
            kept, self.kept = self.kept, None
            if chunk.start >= live:
                break
            if kept is None or kept[0] != chunk:
                kept = chunk, self._score(self.layout.rows(chunk), self.form, again=True)
            rows = self.layout.rows(part := slice(chunk.start, min(chunk.stop, live)))
            at = part if self.args.order else rows.positions
            of_entropy = None if entropy_grad is None else entropy_grad[at]
            self.kernel.backward(rows, kept[1], logprob_grad[at], of_entropy, grads)

    def _score(self, rows: Rows, form: Form, *, again: bool) -> ScoredChunk:
        if self.buffer is None:
            most = max(chunk.stop - chunk.start for chunk in self.chunks)
            self.buffer = large_empty(self.inputs.weight, (most, self.stride), self.kernel.dtype)
        block = self.buffer[: rows.targets.shape[0], : self.kernel.columns]
        return self.kernel.score(rows, block, form, again=again)
