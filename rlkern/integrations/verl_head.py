"""Importing this makes verl's fused `torch` path use rlkern. Name it as `external_lib`."""

from verl.utils.experimental import torch_functional

from rlkern.integrations.verl import FusedLinearForPPO

if not hasattr(torch_functional, "FusedLinearForPPO"):
    raise ImportError(
        "rlkern's head was written for verl 0.9, and this verl has no FusedLinearForPPO"
    )
torch_functional.FusedLinearForPPO = FusedLinearForPPO
