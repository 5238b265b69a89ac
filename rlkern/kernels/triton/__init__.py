"""The Triton back end.

Kernels loop with `while`, because Triton 3.6's interpreter cannot run `range` on a run-time bound
under NumPy 2.4. Lengths and hyper-parameters are run-time arguments, so nothing recompiles.
"""

from rlkern.kernels.triton import (
    decoding,
    encoder,
    gathered,
    groups,
    policy,
    preference,
    product,
    rows,
    scaling,
)

__all__ = [
    "decoding",
    "encoder",
    "gathered",
    "groups",
    "policy",
    "preference",
    "product",
    "rows",
    "scaling",
]
