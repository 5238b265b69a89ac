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
    """A sum for each input that needs one. Until a chunk has `started` them, they are empty.

    dW may be added `into` a tensor of the caller's. It then has no sum here, and no result.
    """

    def __init__(
        self,
        inputs: Inputs,
        needs: Needs,
        dtypes: Sequence[torch.dtype],
        backend: str,
        into: Tensor | None,
    ) -> None:
        self.backend, self.started, self.borrowed = backend, False, into is not None
        needs = (needs[0], needs[1] and not self.borrowed, needs[2])
        self.scale: Tensor | None = None  # multiplies each term; only `triton_tokens` takes one
        self.dtypes = [None if tensor is None else tensor.dtype for tensor in inputs]
        self.hidden, self.weight, self.bias = (
            large_empty(tensor, tensor.shape, dtype) if tensor is not None and needed else None
            for tensor, needed, dtype in zip(inputs, needs, dtypes, strict=True)
        )
        self.weight = into if self.borrowed else self.weight

    def sums(self) -> list[Tensor | None]:
        sums = [self.hidden, None if self.borrowed else self.weight, self.bias]
        return sums if self.started else [None if s is None else s.zero_() for s in sums]

    def finish(
        self, scale: Tensor | None = None, into: Tensor | None = None
    ) -> list[Tensor | None]:
        """The sums, scaled and then rounded to the inputs' dtypes. This uses them up."""

        def finished(total: Tensor, dtype: torch.dtype) -> Tensor:
            out = total if total.dtype == dtype else large_empty(total, total.shape, dtype)
            if scale is None:
                return out if out is total else out.copy_(total)
            return self._scale_into(total, scale, out)

        sums = self.sums()
        if into is not None and scale is not None and sums[1] is not None:
            into.addcmul_(sums[1], scale)
            sums[1] = None
        return [
            None if total is None or dtype is None else finished(total, dtype)
            for total, dtype in zip(sums, self.dtypes, strict=True)
        ]

    def _scale_into(self, total: Tensor, scale: Tensor, out: Tensor) -> Tensor:
        if backends.choose(self.backend, total.device, total.dtype) in backends.TRITON:
            from rlkern.kernels.head.triton_scaling import scale_into

            return scale_into(total, scale, out)
        if total.is_cpu:  # there, a mixed `out=` makes a temporary
            return out.copy_(total.mul_(scale))
        return torch.mul(total, scale, out=out)
