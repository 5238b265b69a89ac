"""Sums of gradients over chunks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlkern.head.arguments import Inputs
from rlkern.kernels.head import Backend
from rlkern.kernels.tensors import large_empty

Needs = Sequence[bool]  # whether hidden, weight and bias need a gradient


class Gradients:
    def __init__(
        self, inputs: Inputs, needs: Needs, dtypes: Sequence[torch.dtype], backend: Backend
    ) -> None:
        self.backend = backend
        self.dtypes = [None if tensor is None else tensor.dtype for tensor in inputs]
        self.hidden, self.weight, self.bias = (
            large_empty(tensor, tensor.shape, dtype) if tensor is not None and needed else None
            for tensor, needed, dtype in zip(inputs, needs, dtypes, strict=True)
        )
        self.started = False

    def sums(self) -> list[Tensor | None]:
        sums = [self.hidden, self.weight, self.bias]
        return sums if self.started else [None if s is None else s.zero_() for s in sums]

    def finish(self, scale: Tensor | None = None) -> list[Tensor | None]:
        """The sums, scaled and then rounded to the inputs' dtypes. This uses them up."""

        def finished(total: Tensor, dtype: torch.dtype) -> Tensor:
            out = total if total.dtype == dtype else large_empty(total, total.shape, dtype)
            return out.copy_(total) if scale is None else self.backend.scale_into(total, scale, out)

        return [
            None if total is None or dtype is None else finished(total, dtype)
            for total, dtype in zip(self.sums(), self.dtypes, strict=True)
        ]
