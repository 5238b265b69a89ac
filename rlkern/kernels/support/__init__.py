"""Logits of a few ids a token, and their gradients: `dots` and `bag_sums`."""

from functools import partial

from rlkern.kernels.backends import triton_or_reference

select = partial(triton_or_reference, __name__)
