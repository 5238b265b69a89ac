"""How a model is trained: which weights, in how much memory, with which layer kernels."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    lora_rank: int = 0
    lora_alpha: float | None = None
    gradient_checkpointing: bool = False
    fsdp: bool = False
    liger: bool = False
    seed: int = 0
    lora_targets: tuple[str, ...] = ()
    compile: bool | None = None  # the layers; None does so if the planned run repays it
