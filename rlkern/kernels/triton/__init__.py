"""The Triton back end.

Kernels loop with `while`, because Triton 3.6's interpreter cannot run `range` on a run-time bound
under NumPy 2.4. Lengths and hyper-parameters are run-time arguments, so nothing recompiles.
"""

from rlkern.kernels.triton import rows
from rlkern.kernels.triton.groups import advantages, t2t_advantages
from rlkern.kernels.triton.policy import token_terms
from rlkern.kernels.triton.preference import pair_terms

__all__ = ["advantages", "pair_terms", "rows", "t2t_advantages", "token_terms"]
