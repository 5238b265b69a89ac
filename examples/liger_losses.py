"""Code written for Liger's fused linear losses, with one import changed."""

import torch

from rlkern.integrations.liger import LigerFusedLinearDPOLoss, LigerFusedLinearGRPOLoss

hidden, weight = (
    torch.randn(4, 8, 64, requires_grad=True),
    torch.randn(1000, 64, requires_grad=True),
)
tokens, mask = torch.randint(1000, (4, 8)), torch.ones(4, 8)

grpo, _ = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False)(
    hidden, weight, tokens, mask, torch.randn(4)
)
dpo, _ = LigerFusedLinearDPOLoss(use_ref_model=False)(weight, hidden, tokens)
(grpo + dpo).backward()
print(f"loss {grpo.item():.4f} and {dpo.item():.4f}")
