"""Modules with the signatures and results of Liger's fused linear losses.

`compiled`, `chunk_size` and `accum_dtype` tune Liger's implementation, so they are accepted and
unused. docs/integrations.md lists what differs on purpose.
"""

from rlkern.integrations.liger.cross_entropy import LigerFusedLinearCrossEntropyLoss
from rlkern.integrations.liger.distillation import (
    LigerFusedLinearCosineSimilarityLoss,
    LigerFusedLinearJSD,
    LigerFusedLinearJSDLoss,
    LigerFusedLinearKLDivLoss,
)
from rlkern.integrations.liger.policy import LigerFusedLinearGRPOLoss
from rlkern.integrations.liger.preference import (
    LigerFusedLinearCPOLoss,
    LigerFusedLinearDPOLoss,
    LigerFusedLinearKTOLoss,
    LigerFusedLinearORPOLoss,
    LigerFusedLinearSimPOLoss,
)
from rlkern.integrations.liger.score_centering import (
    ISCorrection,
    LigerFusedLinearScoreCenteringLoss,
)

__all__ = [
    "ISCorrection",
    "LigerFusedLinearCPOLoss",
    "LigerFusedLinearCosineSimilarityLoss",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearDPOLoss",
    "LigerFusedLinearGRPOLoss",
    "LigerFusedLinearJSD",
    "LigerFusedLinearJSDLoss",
    "LigerFusedLinearKLDivLoss",
    "LigerFusedLinearKTOLoss",
    "LigerFusedLinearORPOLoss",
    "LigerFusedLinearScoreCenteringLoss",
    "LigerFusedLinearSimPOLoss",
]
