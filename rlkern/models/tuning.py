"""How a model is trained: which weights, in how much memory, with which layer kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlkern.models.head import unsupported
from rlkern.options import InputError


@dataclass(frozen=True)
class Tuning:
    lora_rank: int = 0
    lora_alpha: float | None = None
    gradient_checkpointing: bool = False
    fsdp: bool = False
    liger: bool = False
    seed: int = 0


def _layers(model: Any) -> list[nn.Module]:
    layers = [own for own in model.modules() if isinstance(own, GradientCheckpointingLayer)]
    if not layers:
        raise unsupported(model, "it does not mark its layers, which checkpointing and FSDP need")
    return layers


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
            module.forward = MethodType(_adapted, module)  # type: ignore[method-assign]
    return adapted


def _rms_norm(module: Any, x: Tensor) -> Tensor:
    weight = module.weight
    return nn.functional.rms_norm(x.to(weight.dtype), weight.shape, weight, module.variance_epsilon)


@torch.no_grad()
def fuse_norms(model: Any) -> None:
    """Gives each layer that behaves as a plain RMS norm PyTorch's one kernel in place of seven."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        named = type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
        takes_one_input = module.forward.__code__.co_argcount == 2 if named else False
        if takes_one_input and [p.dim() for p in module.parameters()] == [1]:
            x = torch.randn(3, len(module.weight), generator=generator, device="cpu").to(
                module.weight
            )
            own = module(x)
            if (own - _rms_norm(module, x)).norm() <= 4 * torch.finfo(x.dtype).eps * own.norm():
                module.forward = MethodType(_rms_norm, module)


def add_liger(model: Any, device: torch.device) -> None:
    if device.type != "cuda":
        raise InputError("--liger needs a GPU")
    try:
        from liger_kernel.transformers import monkey_patch
    except ImportError as error:
        raise InputError(f"--liger needs the liger-kernel package ({error})") from None
    if model.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise unsupported(model, "Liger has no kernels for it; leave out --liger")
    monkey_patch._apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=False)


def checkpoint_layers(model: Any) -> None:
    # transformers' own switch works only in training mode, which would turn dropout on.
    for layer in _layers(model):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


class Root(nn.Module):
    """A call during which FSDP has the embeddings and the head whole."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def shard(root: Root, device: torch.device, dtype: torch.dtype) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for layer in _layers(root.model):
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    fully_shard(root, mesh=mesh)
