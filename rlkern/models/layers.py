"""Faster or leaner forms of a model's layers: fused norms, Liger's kernels and checkpointing."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlkern.kernels.tensors import autocast_dtype
from rlkern.models.lm_head import unsupported
from rlkern.models.patching import replace_forward, wrapped
from rlkern.options import InputError


def marked_layers(model: Any) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def decoder_layers(model: Any) -> list[nn.Module]:
    if not (layers := marked_layers(model)):
        raise unsupported(model, "it does not mark its layers, which checkpointing and FSDP need")
    return layers


def _rms_norm(module: Any, x: Tensor) -> Tensor:
    weight, device = module.weight, x.device.type
    # A norm of the fp32 residual feeds several matmuls, each of which would cast it and save that.
    dtype = autocast_dtype(x) if x.dtype == weight.dtype else weight.dtype
    with torch.autocast(device, enabled=False):  # which would run and save a 16-bit norm in fp32
        normed = torch.rms_norm(x.to(weight.dtype), weight.shape, weight, module.variance_epsilon)
    return normed.to(dtype)


@torch.no_grad()
def fuse_norms(model: Any) -> None:
    """Gives each layer that behaves as a plain RMS norm PyTorch's one kernel in place of seven."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        named = type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
        takes_one_input = type(module).forward.__code__.co_argcount == 2 if named else False
        if takes_one_input and [p.dim() for p in module.parameters()] == [1]:
            x = torch.randn(3, len(module.weight), generator=generator, device="cpu")
            x = x.to(module.weight)
            expected, tolerance = module(x), 4 * torch.finfo(x.dtype).eps
            if (expected - _rms_norm(module, x)).norm() <= tolerance * expected.norm():
                replace_forward(module, _rms_norm)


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


def checkpointed(model: Any) -> AbstractContextManager[None]:
    """Layers that run in this block keep only their inputs, and run again in backward."""
    # transformers' own switch works only in training mode, which would turn dropout on.
    return wrapped(dict.fromkeys(marked_layers(model), partial(checkpoint, use_reentrant=False)))
