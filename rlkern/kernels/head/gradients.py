"""The head's differentiable inputs, and the sums of their gradients over chunks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlkern.kernels import backends
from rlkern.kernels.tensors import large_empty

Needs = Sequence[bool]  # whether hidden, weight and bias need a gradient


class Inputs(NamedTuple):
    hidden: Tensor  # [N, H]
    weight: Tensor
    bias: Tensor | None


class Gradients:
    """A sum for each input that needs one. Until a chunk has `started` them, they are empty."""

    def __init__(
        self, inputs: Inputs, needs: Needs, dtypes: Sequence[torch.dtype], backend: str
    ) -> None:
        self.backend, self.started = backend, False
        self.scale: Tensor | None = None  # multiplies each term; only `triton_tokens` takes one
        self.dtypes = [None if tensor is None else tensor.dtype for tensor in inputs]
        self.hidden, self.weight, self.bias = (
            large_empty(tensor, tensor.shape, dtype) if tensor is not None and needed else None
            for tensor, needed, dtype in zip(inputs, needs, dtypes, strict=True)
        )

    def sums(self) -> list[Tensor | None]:
        sums = [self.hidden, self.weight, self.bias]
        return sums if self.started else [None if s is None else s.zero_() for s in sums]

    def finish(self, scale: Tensor | None = None) -> list[Tensor | None]:
        """The sums, scaled and then rounded to the inputs' dtypes. This uses them up."""

        def finished(total: Tensor, dtype: torch.dtype) -> Tensor:
            out = total if total.dtype == dtype else large_empty(total, total.shape, dtype)
            if scale is None:
                return out if out is total else out.copy_(total)
            return self._scale_into(total, scale, out)

        return [
            None if total is None or dtype is None else finished(total, dtype)
            for total, dtype in zip(self.sums(), self.dtypes, strict=True)
        ]

    def _scale_into(self, total: Tensor, scale: Tensor, out: Tensor) -> Tensor:
        if backends.choose(self.backend, total.device, total.dtype) in backends.TRITON:
            from rlkern.kernels.head.triton_scaling import scale_into

            return scale_into(total, scale, out)
        if total.is_cpu:  # there, a mixed `out=` makes a temporary
            return out.copy_(total.mul_(scale))
        return torch.mul(total, scale, out=out)
