"""The head with Triton's matmul, which scores each tile of logits before it is rounded."""

import torch
from torch import Tensor

from rlkern.kernels.head import triton_matmul
from rlkern.kernels.head.contract import Form, RowKernels, Rows, ScoredChunk, Transform
from rlkern.kernels.head.gradients import Inputs
from rlkern.kernels.head.library import LibraryHead
from rlkern.kernels.head.routes import Tile


def _aligned(matrix: Tensor) -> Tensor:
    """Contiguous and on a 16-byte boundary, as a tensor descriptor needs. Copies only if not."""
    usable = matrix.is_contiguous() and matrix.storage_offset() * matrix.itemsize % 16 == 0
    return matrix if usable else matrix.clone(memory_format=torch.contiguous_format)


class FusedHead(LibraryHead):
    """For bf16. The backward matmuls stay the library's."""

    def __init__(
        self, inputs: Inputs, transform: Transform, row_kernels: RowKernels, tile: Tile
    ) -> None:
        super().__init__(inputs, torch.bfloat16, transform, row_kernels)
        self.dtype, self.tile = torch.bfloat16, tile
        self.weight = _aligned(self.weight.to(self.dtype))
        self.bias = None if self.bias is None else self.bias.to(self.dtype).contiguous()

    def score(self, rows: Rows, block: Tensor, form: Form, *, again: bool) -> ScoredChunk:
        hidden, picked = self._gather(rows)
        hidden = _aligned(hidden)
        picked = self._target_logits(rows, hidden, block) if picked is None else picked
        # Logits that wait for a gradient pass keep three more bits as fp16.
        block = block.view(torch.float16) if form == "logits" else block
        operands = (hidden, self.weight, self.bias, rows.targets, picked)
        stats = triton_matmul.score(*operands, self.transform, block, form, self.tile)
        return ScoredChunk(form, hidden, block, picked, stats)

    def _logit_grad(
        self, logits: Tensor, targets: Tensor, picked: Tensor, stats: Tensor, *upstream: Tensor
    ) -> Tensor:
        # The stored logits are rounded, and their softmax must still sum to 1.
        stats = self.row_kernels.score(logits, targets, picked, self.transform)
        return super()._logit_grad(logits, targets, picked, stats, *upstream)
