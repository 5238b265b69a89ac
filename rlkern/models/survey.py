"""Finds the layers that mix tokens, and what each does, by watching one short forward pass.

Nothing here raises inside the pass, which would leave FSDP in the middle of it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from rlkern.kernels.tensors import autocast_dtype
from rlkern.models.forward import Plan, cache_keyword
from rlkern.models.mixers import MIXERS, Attention, Layer, Recurrence
from rlkern.models.patching import attention_named, configs_of, wrapped
from rlkern.models.rope import rope_limit

_IMPLEMENTATION = "rlkern_survey"
_TOKENS = 5
_FAR = 1 << 14  # a position at which a mask that claims no window shows one
_UNKNOWN = 1 << 40
_KNOWN_TENSORS = ("position_ids", "cache_position", "s_aux")
# Other kinds, such as sparse attention, differ from these only at lengths that no check reaches.
_LAYER_TYPES = {
    *("attention", "full_attention", "sliding_attention", "chunked_attention"),
    *("conv", "linear_attention", "mamba", "hybrid", "mlp", "moe"),
}


class _Clamped(TorchFunctionMode):
    """A mask may look its tokens up in a table. Past its end, a GPU would stop with an assert."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(i, Tensor) and i.dtype == torch.long for i in index):
                pairs = zip(index, table.shape, strict=False)
                args = table, tuple(i.clamp(max=size - 1) for i, size in pairs)
        return func(*args, **kwargs or {})


def _coded_mask(
    *, mask_function: Any, device: Any = None, local_size: int | None = None, **_: Any
) -> Tensor:
    """Stands in for a mask, and holds its kind: 0 if causal, a window, or minus a chunk."""
    size = local_size or _FAR
    keys = torch.arange(2 * size + 2, device=device)[None]
    queries = torch.tensor([size - 1, size, 2 * size - 1, 2 * size], device=device)[:, None]
    with _Clamped():
        seen, causal = mask_function(0 * keys, 0 * keys, queries, keys), keys <= queries
    kinds = {
        0: causal,
        size: causal & (keys > queries - size),
        -size: causal & (keys // size == queries // size),
    }
    code = next((code for code, mask in kinds.items() if (mask == seen).all()), _UNKNOWN)
    return torch.full((1, 1, _TOKENS, _TOKENS), code, device=device)


class Survey:
    """What the modules of one pass were seen to do, and any reason why they cannot be packed."""

    def __init__(self, plain: str) -> None:
        self.plain = plain  # the model's own attention
        self.layers: dict[nn.Module, Layer] = {}
        self.keys: list[Tensor | None] = []  # of each layer
        self.faults: list[str] = []
        self.drops_out = False
        self.dtype = torch.float32  # the narrowest that a layer computes in

    def require(self, holds: Any, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    def add(self, module: nn.Module, layer: Layer, x: Tensor, k: Tensor | None = None) -> None:
        self.require(module not in self.layers, "one of its modules mixes tokens twice in a pass")
        self.layers[module] = layer
        self.keys.append(k)
        self.dtype = min(self.dtype, autocast_dtype(x), key=lambda dtype: dtype.itemsize)

    def attention(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> None:
        code = 0
        if mask is not None:
            intact = mask.dtype == torch.long and mask.min() == mask.max()
            code = int(mask.max()) if intact else _UNKNOWN
        self.require(code != _UNKNOWN, "its attention mask is not causal, a window or chunks")
        window = options.get("sliding_window")
        self.require(not window or window == code, "its attention and its mask name two windows")
        tensors = [name for name, value in options.items() if isinstance(value, Tensor)]
        for name in tensors:
            self.require(name in _KNOWN_TENSORS, f"its attention takes `{name}`")
        fits = k.shape[2] == q.shape[2] == _TOKENS and v.shape[3] <= k.shape[3]
        self.require(fits, "its keys and values do not match its queries")
        self.drops_out |= bool(options.get("dropout"))
        layer = Attention(
            q.shape[1],
            k.shape[1],
            q.shape[3],
            float(options.get("scaling") or q.shape[3] ** -0.5),
            window=code if code > 0 else None,
            chunk=-code if code < 0 else None,
            softcap=None if self.plain == "sdpa" else options.get("softcap"),  # sdpa drops it
            sinks="s_aux" in tensors,
            source=next((index for index, keys in enumerate(self.keys) if keys is k), None),
        )
        self.add(module, layer, v, k)

    def recurrence(self, module: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        before = len(self.keys)
        output = forward(*args, **kwargs)
        if len(self.keys) == before:  # else it only holds the modules that mix
            hidden = args[0] if args else kwargs.get("hidden_states")
            tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            simple = len(tensors) == 1 and tensors[0] is hidden and isinstance(output, Tensor)
            self.require(simple and MIXERS in kwargs, f"{type(module).__name__} cannot run alone")
            self.add(module, Recurrence(getattr(module, "layer_idx", 0)), tensors[0])
        return output


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if MIXERS in options:
        options[MIXERS].attention(module, q, k, v, attention_mask, options)
    return v.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3]), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _coded_mask)


def _is_recurrent(module: Any) -> bool:
    """Every recurrent block in transformers that can run alone starts with a short convolution."""
    convolves = any(isinstance(getattr(c, "base_layer", c), nn.Conv1d) for c in module.children())
    return convolves and cache_keyword(type(module)) is not None


def survey(
    model: Any, call: Callable[..., Any], device: torch.device
) -> tuple[Plan, torch.dtype] | str:
    """The model's plan and the dtype that it computes in, or why it has no plan."""
    config = model.config.get_text_config()
    if unknown := sorted(set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES):
        return f"it has {unknown[0]} layers"
    if not (model.is_backend_compatible() or model._can_set_attn_implementation()):
        return "its attention cannot be replaced"
    found = Survey(config._attn_implementation)
    names = {module: name for name, module in model.named_modules()}
    blocks = {
        module: partial(found.recurrence, module) for module in names if _is_recurrent(module)
    }
    for module in names:
        if hasattr(module, "is_causal"):
            module.training = True  # shows attention's dropout; the caller puts the modes back
    with wrapped(blocks), attention_named(_IMPLEMENTATION, configs_of(model)):
        ids = torch.arange(1, 1 + _TOKENS, device=device)[None]
        call(input_ids=ids, position_ids=ids - 1, use_cache=False, **{MIXERS: found})
    found.require(found.layers, "its attention cannot be replaced")
    if found.faults:
        return found.faults[0]
    plan = Plan(
        tuple(names[module] for module in found.layers),
        tuple(found.layers.values()),
        rope_limit(model),
        by_place=bool(getattr(config, "attn_temperature_tuning", False)),
        drops_out=found.drops_out,
    )
    return plan, found.dtype
