"""Summaries of a row of logits that TRL logs. They have no gradient."""

import torch
from torch import Tensor

from rlkern.kernels.head.contract import Transform
from rlkern.kernels.tensors import slab_rows


def summary(name: str, logits: Tensor, targets: Tensor, transform: Transform) -> Tensor:
    """`name` is top_id, is_top1, mean_logits or log_sum_sq_probs."""
    if name == "top_id":
        return logits.argmax(1)
    if name == "is_top1":
        return logits.argmax(1) == targets
    if name == "mean_logits" and not transform.inner:
        return logits.mean(1, dtype=torch.float32) * transform.outer
    slabs = logits.split(slab_rows(logits.shape[1], logits.device))
    scaled = (transform.level(slab.float()) * transform.outer for slab in slabs)
    if name == "mean_logits":
        return torch.cat([slab.mean(1) for slab in scaled])
    return torch.cat([slab.softmax(1).square().sum(1).log() for slab in scaled])
