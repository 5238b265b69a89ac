"""A folder an operation, each with its contract, its reference, its fast forms and its `select`.

The back ends are `torch` (the reference), `cpu`, `triton` and `cuda`. An operation with no kernel
of its own on a back end uses its reference there.
"""

from rlkern.kernels.backends import resolve_device

__all__ = ["resolve_device"]
