"""Runs a packed model's layers through `torch.compile`, with one graph for all layers and lengths.

A layer is compiled if attention is its only mixer. That is one custom op, so Inductor fuses the
norms, RoPE, activations and casts around it, and the graph knows nothing of the batch's layout.
"""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from rlkern.models.layers import marked_layers
from rlkern.models.mixers import IMPLEMENTATION, MIXERS, Attention, Layer
from rlkern.models.packing import PackedAttention
from rlkern.models.patching import attention_named

# Inductor tunes its code for this many tokens, whatever the first batch has. So a resumed run,
# which starts with another batch, gets the same code and the same bits.
_TYPICAL_TOKENS = 1024
_FEWEST_TOKENS = 5  # fewer could be taken for another dimension, such as the 3 or 4 axes of M-RoPE
_MOST_GRAPHS = 32  # one for each kind of layer, in training, in the reference and in the sampler
# Tokens x layers x hidden size from which a run should save well over the time of compiling.
_WORTH_COMPILING = {"cuda": 1e11, "cpu": 5e10}
# transformers 5.17 checkpoints a layer's whole call, and 5.27 its `forward`.
_CHECKPOINTS_CALLS = "__call__" in vars(GradientCheckpointingLayer)
_running = threading.local()


def repays(model: Any, device: torch.device, tokens: int) -> bool:
    """Whether to compile for a run of this many tokens a rank. No clock has a say in it."""
    config = model.config.get_text_config()
    work = tokens * config.num_hidden_layers * config.hidden_size
    return work >= _WORTH_COMPILING.get(device.type, float("inf"))


@torch.library.custom_op("rlkern::attend", mutates_args=())
def _attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
    return _running.mixer.attend(q, k, v, sinks).to(q.dtype).contiguous()


@_attend.register_fake
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


class _Opaque:
    """Stands in for any mixer when there is no gradient, so that no mixer or cache is traced."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return _attend(q, k, v, sinks)


def _call(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _compile(backend: Any) -> Callable[..., Any]:
    # Dynamo keeps graphs on a function's code, so each compiler gets a copy of that.
    call = FunctionType(_call.__code__.replace(), globals())
    compiled = torch.compile(call, backend=backend, fullgraph=True, dynamic=False)
    limited = torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS)(compiled)
    # Backward is compiled at once, so that a failure comes while the layer can still run eagerly.
    return torch._functorch.config.patch(force_non_lazy_backward_lowering=True)(limited)


def _vary(tensor: Tensor, dim: int) -> None:
    torch._dynamo.mark_dynamic(tensor, dim, hint_override=_TYPICAL_TOKENS)


def _checkpoint_outside(layer: Any, run: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Moves transformers' checkpoint out of a layer's `forward`, where Dynamo cannot trace it."""
    if not isinstance(kwargs.get(MIXERS), dict):  # a plain pass, or one that is being compiled
        return forward(*args, **kwargs)
    checkpoints = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
    if _CHECKPOINTS_CALLS or not checkpoints:
        return run(forward, *args, **kwargs)

    def whole_layer(*args: Any) -> Any:
        layer.gradient_checkpointing = False
        try:
            return run(forward, *args, **kwargs)
        finally:
            layer.gradient_checkpointing = True

    return layer._gradient_checkpointing_func(whole_layer, *args)


class Compiler:
    """Compiles the layers of a model and of its replicas, until it first fails."""

    def __init__(self, backend: Any = "inductor") -> None:
        self._call = _compile(backend)
        self.failure: str | None = None

    def wrappers(
        self, model: nn.Module, modules: Sequence[nn.Module], layers: Sequence[Layer]
    ) -> Mapping[nn.Module, Callable[..., Any]]:
        """A wrapper for each decoder layer that can be compiled. `modules` compute `layers`."""
        kinds = dict(zip(modules, layers, strict=True))
        found = {}
        for layer in marked_layers(model):
            mixing = [module for module in layer.modules() if module in kinds]
            if len(mixing) == 1 and isinstance(kinds[mixing[0]], Attention):
                found[layer] = partial(_checkpoint_outside, layer, partial(self._run, mixing[0]))
        return found

    def _run(self, attention: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        tokens = args[0].shape[1] if args else 0
        if self.failure or tokens < _FEWEST_TOKENS:
            return forward(*args, **kwargs)
        mixer, hidden = kwargs[MIXERS][attention], args[0]
        if torch.is_grad_enabled():
            assert isinstance(mixer, PackedAttention)
            for tensor in mixer.layout:
                _vary(tensor, tensor.dim() - 1)
            if not hidden.requires_grad:  # or the layer over a frozen embedding has its own graph
                hidden = hidden.detach().requires_grad_()
        else:
            _running.mixer, mixer = mixer, _Opaque()
        inputs = (hidden, *args[1:]), kwargs | {MIXERS: mixer}
        for leaf in tree_leaves(inputs):
            if isinstance(leaf, Tensor) and tokens in leaf.shape:
                _vary(leaf, leaf.shape.index(tokens))
        try:
            with attention_named(IMPLEMENTATION, [attention.config]):
                return self._call(forward, *inputs)
        except _compile_errors() as error:
            cause = getattr(error, "inner_exception", error)
            self.failure = f"{type(cause).__name__}: {cause}".splitlines()[0]
            warnings.warn(f"rlkern stops compiling layers: {self.failure}", stacklevel=2)
            return forward(*args, **kwargs)
        finally:
            _running.mixer = None


def _compile_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
    from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

    return TorchDynamoException, FailOnRecompileLimitHit, ConstraintViolationError
