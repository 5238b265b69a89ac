"""The one chunk loop: scores rows of hidden states against the head, and forms their gradients.

A chunk's buffer is in one of two forms. *Factored*: it holds E, and dLoss/dz = v * E for a
number v a row, so the backward products need no further pass. *Logits*: it holds z, and a second
pass turns that into dLoss/dz. The entropy's gradient needs the second form, and so do a sharded
head and fp16, which cannot hold E.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rlkern.head.arguments import Call, Inputs
from rlkern.head.chunks import make_plan
from rlkern.head.gradients import Gradients, Needs
from rlkern.kernels import head
from rlkern.kernels.head import matmuls
from rlkern.kernels.head.contract import ENTROPY, LOGPROB, TOTAL, Form
from rlkern.kernels.tensors import large_empty, score_dtype
from rlkern.options import InputError


class _Chunk(NamedTuple):
    rows: slice
    form: Form
    hidden: Tensor
    block: Tensor
    picked: Tensor
    stats: Tensor


class Sweep:
    def __init__(self, inputs: Inputs, call: Call, *, balance: bool = False) -> None:
        hidden, weight, bias = inputs
        self.inputs = Inputs(
            hidden.detach(), weight.detach(), bias if bias is None else bias.detach()
        )
        self.call = call
        self.wide = score_dtype(call.dtype)
        self.backend = head.select(call.backend, hidden.device, call.dtype, hidden.shape[1])
        if self.backend.product and (call.shard or call.observe):
            if call.backend != "auto":
                raise InputError(
                    f"backend={call.backend!r} cannot serve a sharded head or DPO's logs"
                )
            self.backend = self.backend._replace(product=None)
        fused = self.backend.product is not None
        self.dtype = call.dtype if fused else matmuls.matmul_dtype(call.dtype, hidden.device)
        # A GPU casts the head once, as autocast does. The CPU casts it in blocks, in cache.
        self.weight = self.inputs.weight
        if fused or not hidden.is_cpu:
            self.weight = self.weight.to(self.dtype)
        # Rows are aligned for 128-bit loads. The extra line keeps them off one CPU cache set.
        columns = call.shard.widest if call.shard else len(weight)
        self.stride = columns + -columns % 64 + (16 if hidden.is_cpu else 0)
        capacity = max(1, call.memory_budget // (self.stride * self.dtype.itemsize))
        vocab = call.shard.vocab if call.shard else len(weight)
        self.plan = make_plan(call, vocab, capacity, balance=balance)
        self.scores = hidden.new_zeros(2, len(hidden), dtype=self.wide)
        self.buffer: Tensor | None = None
        self.kept: _Chunk | None = None
        self.can_factor = self.dtype != torch.float16 and not call.shard
        self.form: Form = "factored" if self.can_factor and not call.entropy_grad else "logits"

    def results(self) -> tuple[Tensor, Tensor]:
        """The log-probs and entropies so far, 0 elsewhere, in the shape of the targets."""
        logprobs, entropy = (row.clone().view(self.call.targets.shape) for row in self.scores)
        return logprobs, entropy

    def release(self) -> None:
        self.buffer = self.kept = None

    def new_gradients(self, needs: Needs, *, final: bool) -> Gradients:
        """Sums are fp32, unless they are `final` (never scaled) and have one term."""
        terms = sum(chunk.start < self.plan.live for chunk in self.plan.chunks)
        hidden, weight, _ = self.inputs
        direct = final and terms <= 1
        dtypes = (hidden.dtype if final else self.wide, weight.dtype if direct else self.wide)
        grads = Gradients(self.inputs, needs, (*dtypes, self.wide), self.backend)
        if grads.hidden is not None and self.plan.live < len(hidden):
            grads.hidden.zero_()
        return grads

    def forward(self, chunks: Sequence[slice], form: Form) -> None:
        """Scores `chunks`, and keeps the first of them for `backward`."""
        for rows in reversed(chunks):
            # Only the kept chunk is used again, so the others skip writing E.
            self.kept = self._score(rows, form if rows is chunks[0] else "none", first=True)
            stats = self.kept.stats[:, LOGPROB : ENTROPY + 1]
            self.scores[:, self.positions(rows)] = stats.T

    def backward(
        self,
        chunks: Sequence[slice],
        logprob_grad: Tensor,
        entropy_grad: Tensor | None,
        grads: Gradients,
    ) -> None:
        """Adds the gradients of `chunks`, given dLoss/dlogprob and dLoss/dentropy a token."""
        upstream = logprob_grad.flatten(), None if entropy_grad is None else entropy_grad.flatten()
        for rows in chunks:
            chunk, self.kept = self.kept, None
            if rows.start >= self.plan.live:
                break
            if chunk is None or chunk.rows != rows:
                chunk = self._score(rows, self.form)
            self._add_gradients(chunk, grads, *upstream)

    def positions(self, rows: slice) -> Tensor | slice:
        return rows if self.plan.order is None else self.plan.order[rows]

    def _block(self, count: int) -> Tensor:
        if self.buffer is None:
            most = max(chunk.stop - chunk.start for chunk in self.plan.chunks)
            self.buffer = large_empty(self.weight, (most, self.stride), self.dtype)
        return self.buffer[:count, : len(self.weight)]

    def _score(self, rows: slice, form: Form, *, first: bool = False) -> _Chunk:
        targets, bias, shard = self.plan.targets[rows], self.inputs.bias, self.call.shard
        if shard:
            targets, owned = shard.local(targets)
        hidden = self.inputs.hidden[self.positions(rows)].to(self.dtype).contiguous()
        ids = targets
        if self.plan.holes:
            hidden = hidden.masked_fill((targets < 0)[:, None], 0)
            ids = targets.clamp(0, len(self.weight) - 1)
        block = self._block(len(hidden))
        product, transform = self.backend.product, self.call.transform
        if product is None:
            matmuls.project(hidden, self.weight, bias, block)
        if first and self.call.observe:
            self.call.observe(self.positions(rows), block, targets)
        if self.dtype == self.wide:
            picked = block.gather(1, ids[:, None])[:, 0]
        else:
            # The target's logit enters every term, so it is computed apart, without rounding.
            picked = self.weight[ids].to(self.dtype).to(self.wide).mul_(hidden).sum(1)
            picked = picked if bias is None else picked + bias[ids].to(self.dtype)
        if product is None:
            factored = form == "factored"
            stats = self.backend.rows.score(
                block, targets, picked, transform, exponentiate=factored
            )
        else:
            self.weight, hidden = matmuls.aligned(self.weight), matmuls.aligned(hidden)
            bias = None if bias is None else bias.to(self.dtype).contiguous()
            # Logits that wait for a gradient pass keep three more bits as fp16.
            block = block.view(torch.float16) if form == "logits" else block
            stats = product(hidden, self.weight, bias, targets, picked, transform, block, form)
        if shard:
            stats = shard.joined(stats, owned, transform)
        return _Chunk(rows, form, hidden, block, picked, stats)

    def _add_gradients(
        self, chunk: _Chunk, grads: Gradients, logprob_grad: Tensor, entropy_grad: Tensor | None
    ) -> None:
        rows = slice(chunk.rows.start, min(chunk.rows.stop, self.plan.live))
        count, at, targets = rows.stop - rows.start, self.positions(rows), self.plan.targets[rows]
        hidden, block, picked, stats = (tensor[:count] for tensor in chunk[2:])
        g, transform = logprob_grad[at], self.call.transform
        if self.plan.holes:
            g = g.masked_fill(targets < 0, 0)
        if chunk.form == "factored":
            v = (g * -transform.gain / stats[:, TOTAL])[:, None]
        else:
            if self.backend.product:
                # The stored logits are rounded, and their softmax must still sum to 1.
                stats = self.backend.rows.score(block, targets, picked, transform)
            h = torch.zeros_like(g) if entropy_grad is None else entropy_grad[at]
            logits, block = block, block.view(self.dtype)
            gradient = self.backend.rows.gradient
            if self.call.shard:
                gradient = partial(self.call.shard.gradient, self.backend.rows)
            gradient(logits, targets, picked, transform, stats, g, h, block)
            v = g.new_ones(count, 1)

        if grads.hidden is not None:
            unscaled = torch.empty_like(hidden, dtype=self.wide)
            matmuls.project_back(block, self.weight, unscaled)
            grads.hidden[at] = unscaled.mul_(v).to(grads.hidden.dtype)
        if grads.weight is not None:
            matmuls.project_weight(
                block, (v * hidden).to(self.dtype), grads.weight, add=grads.started
            )
        if grads.bias is not None:
            matmuls.multiply(block.T, v.to(self.dtype), grads.bias[:, None], add=grads.started)
        grads.started = True
