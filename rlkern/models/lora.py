"""LoRA through PEFT: new adapters, a saved adapter, and a user's PeftModel."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rlkern.models.lm_head import unsupported
from rlkern.models.patching import replace_forward
from rlkern.models.text_model import path_of
from rlkern.models.tuning import Tuning
from rlkern.options import InputError

# PEFT refuses `out_proj` in these, whose fused kernel reads that layer's weight and never calls it.
_MAMBA = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
CHANGED = "differs_from_checkpoint"  # set on a user's model once it has been trained in place


def unwrap(model: Any) -> Any:
    """The transformers model in a PeftModel, with the adapters' layers; or `model` itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _adapted(layer: Any, x: Tensor) -> Tensor:
    """PEFT's layer without its passes to widen the input, scale the update and add it."""
    rows = x.flatten(0, -2)
    out, low = layer.base_layer(rows), layer.lora_A["default"](rows)
    up = layer.lora_B["default"].weight.to(out.dtype)
    return out.addmm_(low, up.T, alpha=layer.scaling["default"]).unflatten(0, x.shape[:-1])


def fuse_adapters(model: Any) -> None:
    """Speeds up each layer that has one plain adapter. Others, such as DoRA, keep PEFT's code."""
    from peft.tuners.lora import Linear

    for layer in model.modules():
        if type(layer) is Linear and list(layer.lora_A) == layer.active_adapters == ["default"]:
            special = layer.lora_variant or layer.lora_bias["default"]
            if not (special or layer.merged or layer.disable_adapters):
                replace_forward(layer, _adapted)


def _linears(model: Any) -> dict[str, Any]:
    from transformers.pytorch_utils import Conv1D

    head, layers = model.get_output_embeddings(), model.named_modules()
    return {
        path: layer
        for path, layer in layers
        if isinstance(layer, nn.Linear | Conv1D) and layer is not head
    }


@torch.no_grad()
def _unfit(model: Any) -> set[str]:
    """The linear layers that get no adapter."""
    linears = _linears(model)
    # A model that is frozen throughout was made ready for LoRA, and marks no layer as off limits.
    partly_frozen = any(layer.weight.requires_grad for layer in linears.values())

    def unfit(path: str, layer: Any) -> bool:
        if partly_frozen and not layer.weight.requires_grad:
            return True
        if model.config.model_type in _MAMBA and path.endswith(".out_proj"):
            return True
        if isinstance(layer, nn.Linear) and type(layer) is not nn.Linear:
            # Llama 4's router is a linear layer by class, but it returns a choice of experts.
            return not isinstance(layer(layer.weight.new_zeros(1, layer.in_features)), Tensor)
        return False

    return {path for path, layer in linears.items() if unfit(path, layer)}


def _targets(model: Any, names: tuple[str, ...], unfit: set[str]) -> dict[str, Any]:
    """LoraConfig's keywords for these names of linear layers, or of experts' stacked weights."""
    if names in ((), ("all-linear",)):
        return {"target_modules": "all-linear"}
    linears = set(_linears(model)) - unfit
    stacked = {
        path
        for path, weight in model.named_parameters()
        if weight.dim() == 3 and weight.requires_grad and not path.endswith(".weight")
    }

    def among(paths: set[str], name: str) -> bool:
        return any(f".{path}".endswith(f".{name}") for path in paths)

    if unknown := [name for name in names if not among(linears | stacked, name)]:
        choices = ", ".join(sorted({path.rpartition(".")[2] for path in linears | stacked}))
        raise InputError(f"LoRA cannot target {unknown[0]!r} in this model; it has {choices}")
    return {
        "target_modules": [name for name in names if among(linears, name)],
        "target_parameters": [name for name in names if among(stacked, name)] or None,
    }


def _pattern(paths: Iterable[str]) -> str | None:
    """Matches these modules and all that is inside them."""
    either = "|".join(map(re.escape, sorted(paths)))
    return rf"({either})(\..*)?" if either else None


def _base_name(model: Any) -> str:
    """The checkpoint that a saved adapter goes on, from any folder; empty if there is none."""
    name = "" if getattr(model, CHANGED, False) else model.name_or_path
    return os.path.abspath(name) if os.path.isdir(name) else name


def add_lora(model: Any, tuning: Tuning, towers: Iterable[str]) -> Any:
    """Adapts the model in place, and returns PEFT's wrapper.

    `towers` are the paths of the parts that the original has and `model` now lacks.
    """
    from peft import LoraConfig, get_peft_model

    unfit = _unfit(model)
    config = LoraConfig(
        r=tuning.lora_rank,
        lora_alpha=tuning.lora_alpha or 2 * tuning.lora_rank,  # type: ignore[arg-type]
        exclude_modules=_pattern(unfit),
        task_type="CAUSAL_LM",
        **_targets(model, tuning.lora_targets, unfit),
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(tuning.seed)  # every rank starts alike
        try:
            adapted = get_peft_model(model, config).eval()
        except ValueError as error:
            raise unsupported(model, f"PEFT cannot adapt it ({error})") from error
    adapted.active_peft_config.base_model_name_or_path = _base_name(model)
    # PEFT saves short names such as `q_proj`, which a vision tower has too.
    adapted.active_peft_config.exclude_modules = _pattern([*unfit, *towers])
    return adapted


def continued(adapted: Any, tuning: Tuning) -> Tuning:
    """`tuning` with the settings of the model's adapter. Asking for others is refused."""
    config, model = adapted.active_peft_config, unwrap(adapted)
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise unsupported(model, "its adapter changes the prompt, or acts on only a part of it")
    rank, alpha = getattr(config, "r", 0), getattr(config, "lora_alpha", None)
    paths = [*adapted.targeted_module_names, *adapted.targeted_parameter_names]
    names = [name for name in tuning.lora_targets if name != "all-linear"]
    ends = tuple(f".{name}" for name in names)
    same_targets = not ends or (
        all(path.endswith(ends) for path in paths)
        and all(any(path.endswith(end) for path in paths) for end in ends)
    )
    if not (tuning.lora_rank in (0, rank) and tuning.lora_alpha in (None, alpha) and same_targets):
        raise InputError(
            f"the model has an adapter already (rank {rank}, alpha {alpha}): leave out the LoRA "
            "settings to go on training it, or start from the merged model"
        )
    return replace(tuning, lora_rank=rank, lora_alpha=alpha)


def load_adapter(model: Any, config: Any, name: str) -> Any:
    """The PeftModel of a saved adapter, ready to train. PEFT only warns if it does not fit."""
    from peft import get_peft_model

    config.inference_mode = False
    refusal = f"the adapter {name!r} does not fit its base model {model.name_or_path!r}"
    try:
        with torch.random.fork_rng([]):
            adapted = get_peft_model(model, config)
        report = adapted.load_adapter(name, "default", is_trainable=True, torch_device="cpu")
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{refusal}: {' '.join(str(error).split())[:300]}") from error
    adapted.active_peft_config.base_model_name_or_path = _base_name(model)
    # An adapter for the text alone may leave layers of the same name in a tower untouched.
    body = path_of(adapted, model.get_decoder())
    missing = [key for key in report.missing_keys if key.startswith(body)]
    if wrong := [*report.unexpected_keys, *missing]:
        raise InputError(f"{refusal}: only one of them has {wrong[0]}")
    return adapted


def merged(adapted: Any) -> Any:
    """The plain model, in fp32 copies: a 16-bit weight would lose most of a small update."""
    for weight in adapted.parameters():
        weight.data = weight.data.to(torch.float32, copy=True)
    return adapted.merge_and_unload()
