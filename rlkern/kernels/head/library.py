"""The head as the library's matmuls around a back end's row kernels."""

from types import ModuleType

import torch
from torch import Tensor

from rlkern.kernels.head import matmuls
from rlkern.kernels.head.contract import TOTAL, Form, RowKernels, Rows, ScoredChunk, Transform
from rlkern.kernels.head.gradients import Gradients, Inputs
from rlkern.kernels.head.summaries import summary
from rlkern.kernels.tensors import score_dtype


class LibraryHead:
    """The plain `HeadKernel`. The others change one of its steps."""

    token_kernels: ModuleType | None = None  # `triton_tokens`, on a route that has them

    def __init__(
        self,
        inputs: Inputs,
        dtype: torch.dtype,
        transform: Transform,
        row_kernels: RowKernels,
        summaries: tuple[str, ...] = (),
    ) -> None:
        self.hidden, self.weight, self.bias = inputs
        self.transform, self.row_kernels, self.summaries = transform, row_kernels, summaries
        self.output_names = ("logprobs", "entropy", *summaries)
        self.dtype, self.wide = matmuls.matmul_dtype(dtype, self.hidden.device), score_dtype(dtype)
        # A GPU narrows the head once, as autocast does. Other casts are in blocks, to save memory.
        if self.dtype == dtype and not self.hidden.is_cpu:
            self.weight = self.weight.to(dtype)
        self.vocab = self.columns = len(self.weight)
        self.can_factor = self.dtype != torch.float16  # which cannot hold E

    def score(self, rows: Rows, block: Tensor, form: Form, *, again: bool) -> ScoredChunk:
        (hidden, picked), targets, transform = self._gather(rows), rows.targets, self.transform
        matmuls.project(hidden, self.weight, self.bias, block)
        names = () if again else self.summaries
        summaries = [summary(name, block, targets, transform) for name in names]
        picked = self._target_logits(rows, hidden, block) if picked is None else picked
        factored = form == "factored"
        stats = self.row_kernels.score(block, targets, picked, transform, exponentiate=factored)
        return ScoredChunk(form, hidden, block, picked, stats, summaries)

    def backward(
        self,
        rows: Rows,
        chunk: ScoredChunk,
        logprob_grad: Tensor,
        entropy_grad: Tensor | None,
        grads: Gradients,
    ) -> None:
        count, kept = rows.targets.shape[0], (chunk.hidden, chunk.block, chunk.picked, chunk.stats)
        whole = count == chunk.block.shape[0]
        hidden, block, picked, stats = kept if whole else (tensor[:count] for tensor in kept)
        if self.token_kernels and chunk.form == "factored":
            parts = (logprob_grad, self.transform.gain, self._hidden_grad(block, grads), grads)
            scaled, factor = self.token_kernels.spread(rows, chunk, *parts)
            return self._add_to_head(block, scaled, factor, grads)
        if rows.holes:
            logprob_grad = logprob_grad.masked_fill(rows.targets < 0, 0)
        # From here on, dLoss/dlogits = factor * block.
        if chunk.form == "factored":
            factor = (logprob_grad * -self.transform.gain / stats[:, TOTAL])[:, None]
        else:
            entropy_grad = torch.zeros_like(logprob_grad) if entropy_grad is None else entropy_grad
            block = self._logit_grad(block, rows.targets, picked, stats, logprob_grad, entropy_grad)
            factor = logprob_grad.new_ones(len(block), 1)
        self._add_gradients(rows, hidden, block, factor, grads)

    def _add_gradients(
        self, rows: Rows, hidden: Tensor, block: Tensor, factor: Tensor, grads: Gradients
    ) -> None:
        if (unscaled := self._hidden_grad(block, grads)) is not None and grads.hidden is not None:
            grads.hidden[rows.positions] = unscaled.mul_(factor).to(grads.hidden.dtype)
        scaled = None if grads.weight is None else (factor * hidden).to(self.dtype)
        self._add_to_head(block, scaled, factor, grads)

    def _hidden_grad(self, block: Tensor, grads: Gradients) -> Tensor | None:
        """block W, if dX is needed."""
        if grads.hidden is None:
            return None
        unscaled = block.new_empty(len(block), self.weight.shape[1], dtype=self.wide)
        matmuls.project_back(block, self.weight, unscaled)
        return unscaled

    def _add_to_head(
        self, block: Tensor, scaled: Tensor | None, factor: Tensor, grads: Gradients
    ) -> None:
        if grads.weight is not None and scaled is not None:
            matmuls.project_weight(block, scaled, grads.weight, add=grads.started or grads.borrowed)
        if grads.bias is not None:
            matmuls.multiply(block.T, factor.to(self.dtype), grads.bias[:, None], add=grads.started)
        grads.started = True

    def _gather(self, rows: Rows) -> tuple[Tensor, Tensor | None]:
        """The rows' hidden states, and their targets' logits if one kernel gives both."""
        if not self.token_kernels:
            return self._hidden(rows), None
        inputs = Inputs(self.hidden, self.weight, self.bias)
        return self.token_kernels.gather(rows, inputs, self.dtype)

    def _hidden(self, rows: Rows) -> Tensor:
        hidden = self.hidden[rows.positions].to(self.dtype).contiguous()
        return hidden.masked_fill((rows.targets < 0)[:, None], 0) if rows.holes else hidden

    def _target_logits(self, rows: Rows, hidden: Tensor, block: Tensor) -> Tensor:
        ids = rows.targets.clamp(0, len(self.weight) - 1) if rows.holes else rows.targets
        if self.dtype == self.wide:
            return block.gather(1, ids[:, None])[:, 0]
        # The target's logit enters every term, so it is computed apart, without rounding.
        picked = self.weight[ids].to(self.dtype).to(self.wide).mul_(hidden).sum(1)
        return picked if self.bias is None else picked + self.bias[ids].to(self.dtype)

    def _logit_grad(
        self, logits: Tensor, targets: Tensor, picked: Tensor, stats: Tensor, *upstream: Tensor
    ) -> Tensor:
        """dLoss/dlogits, in the memory of `logits`."""
        (logprob_grad, entropy_grad), out = upstream, logits.view(self.dtype)
        self.row_kernels.gradient(
            logits, targets, picked, self.transform, stats, logprob_grad, entropy_grad, out
        )
        return out
