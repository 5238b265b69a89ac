"""The packed DeBERTa encoder's `attend` and `add_norm`. `reference` gives the formulas."""

from functools import partial

from rlkern.kernels.backends import triton_or_reference

select = partial(triton_or_reference, __name__)
