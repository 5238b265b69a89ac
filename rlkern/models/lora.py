"""LoRA through PEFT."""

from typing import Any

import torch
from torch import Tensor

from rlkern.models.patching import replace_forward
from rlkern.models.tuning import Tuning


def _adapted(layer: Any, x: Tensor) -> Tensor:
    """PEFT's layer without its passes to widen the input, scale the update and add it."""
    rows = x.flatten(0, -2)
    out, low = layer.base_layer(rows), layer.lora_A["default"](rows)
    up = layer.lora_B["default"].weight.to(out.dtype)
    return out.addmm_(low, up.T, alpha=layer.scaling["default"]).unflatten(0, x.shape[:-1])


def add_lora(model: Any, tuning: Tuning) -> Any:
    """Adapts every linear layer but the head, in place, and returns PEFT's wrapper."""
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import Linear

    config = LoraConfig(
        r=tuning.lora_rank,
        lora_alpha=tuning.lora_alpha or 2 * tuning.lora_rank,  # type: ignore[arg-type]
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(tuning.seed)  # every process starts alike
        adapted = get_peft_model(model, config).eval()
    for module in model.modules():
        if type(module) is Linear:
            replace_forward(module, _adapted)
    return adapted
