"""Runs a transformers model on one row of tokens, with a `Mixer` in each layer that mixes tokens.

The model's own modules do all the rest. The mixers travel as a keyword, and attention is replaced
through transformers' interface. Nothing stays on the model after a pass.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface

from rlkern.kernels.tensors import autocast_dtype
from rlkern.models.compiling import Compiler
from rlkern.models.layers import checkpointed
from rlkern.models.mixers import IMPLEMENTATION, MIXERS, OFFSETS, Attention, Layer, Mixer
from rlkern.models.packing import pack
from rlkern.models.padding import on_device
from rlkern.models.patching import attention_named, configs_of, wrapped
from rlkern.models.prefixes import Tokens
from rlkern.models.rope import rope_by_row


class Plan(NamedTuple):
    """What probing found out about a model. It holds for the model's copies too."""

    names: tuple[str, ...]  # of the modules that mix tokens, in the order of their calls
    layers: tuple[Layer, ...]  # what each of them does
    rope_limit: int | None = None
    by_place: bool = False  # attention counts positions from its cache's length, as in Llama 4
    drops_out: bool = False  # attention has dropout in training mode, which no mixer has


def _mixer(module: nn.Module, mixers: Any) -> Any:
    return mixers[module] if isinstance(mixers, dict) else mixers


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    dtype, width = autocast_dtype(v), v.shape[3]
    if width < k.shape[3]:  # latent attention
        v = nn.functional.pad(v, (0, k.shape[3] - width))
    rows = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (q, k, v))
    out = _mixer(module, options[MIXERS]).attend(*rows, options.get("s_aux"))
    return (out if width == k.shape[3] else out[..., :width])[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


def cache_keyword(kind: type[nn.Module]) -> str | None:
    """The name of a module's cache argument, which varies by model and by version."""
    names = inspect.signature(kind.forward).parameters
    return next((n for n in ("cache", "cache_params", "past_key_values") if n in names), None)


class _Offsets:
    """A cache that keeps nothing, and whose length turns places in the row into positions."""

    def __init__(self, offsets: Tensor) -> None:
        self.offsets = offsets

    def get_seq_length(self, *_: Any) -> Tensor:
        return self.offsets

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return k, v


def _attend(module: Any, keyword: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if OFFSETS in kwargs:
        kwargs[keyword] = _Offsets(kwargs.pop(OFFSETS))
    if MIXERS not in kwargs or module.config._attn_implementation == IMPLEMENTATION:
        return forward(*args, **kwargs)
    with attention_named(IMPLEMENTATION, [module.config]):  # a layer is recomputed in backward
        return forward(*args, **kwargs)


def _recur(module: Any, keyword: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if MIXERS not in kwargs:
        return forward(*args, **kwargs)

    def block(hidden: Tensor, cache: Any = None, mask: Tensor | None = None) -> Tensor:
        return forward(hidden, attention_mask=mask, **{keyword: cache})

    hidden = args[0] if args else kwargs["hidden_states"]
    return _mixer(module, kwargs[MIXERS]).recur(block, hidden.squeeze(0))[None]


class PackedModel:
    """A model that can run any tokens as one row, given a mixer for each of `layers`.

    `probing.probe_packing` makes one for any transformers causal LM that passes its check.
    """

    def __init__(self, model: Any, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.layers, self.rope_limit = plan.layers, plan.rope_limit
        self.modules = [model.get_submodule(name) for name in plan.names]
        self.configs = configs_of(model)
        self.use(None)
        self._wrappers = {
            module: partial(
                _attend if isinstance(layer, Attention) else _recur,
                module,
                cache_keyword(type(module)),
            )
            for module, layer in zip(self.modules, self.layers, strict=True)
        }

    @property
    def compiled(self) -> bool:
        """Whether passes run compiled layers. Setting it makes no check against eager ones."""
        return bool(self._compiled_layers and self.compiler and not self.compiler.failure)

    @compiled.setter
    def compiled(self, wanted: bool) -> None:
        self.use((self.compiler or Compiler()) if wanted else None)

    def use(self, compiler: Compiler | None) -> None:
        """Compiles with this from now on."""
        self.compiler = compiler
        found = compiler.wrappers(self.model, self.modules, self.layers) if compiler else {}
        self._compiled_layers = found

    def hidden(
        self,
        ids: Tensor,
        positions: Tensor,
        mixers: Sequence[Mixer],
        long: Tensor | None = None,
        checkpointing: bool = False,
    ) -> Tensor:
        """The last hidden state of each of `ids`, [N, H]. `long` is as in `rope_by_row`."""
        output = self.run(self.model.base_model, ids, positions, mixers, long, checkpointing)
        return output.last_hidden_state.squeeze(0)

    def pack(
        self, sequences: Sequence[Tokens], lengths: Sequence[int], device: Any, share: bool = True
    ) -> tuple[tuple[Tensor, Tensor, list[Mixer], Tensor | None], list[np.ndarray]]:
        """The arguments of `hidden` and `run`, and the row of each token of each sequence.

        A sequence may be the start of a longer one, whose length is in `lengths`.
        """
        over = [length > (self.rope_limit or np.inf) for length in lengths]
        packing, paths = pack(sequences, device, over if share else range(len(sequences)))
        long = None
        if any(over):
            flags = np.zeros(len(packing.ids), bool)
            flags[np.concatenate([p for p, flag in zip(paths, over, strict=True) if flag])] = True
            long = on_device(flags, device, torch.bool)
        mixers = [packing.mixer(layer) for layer in self.layers]
        return (packing.ids, packing.positions, mixers, long), paths

    def run(
        self,
        call: Callable[..., Any],
        ids: Tensor,
        positions: Tensor,
        mixers: Sequence[Mixer],
        long: Tensor | None = None,
        checkpointing: bool = False,
    ) -> Any:
        """The output of `call`, which is the model, a part of it or a wrapper such as DDP."""
        inputs: dict[str, Any] = {MIXERS: dict(zip(self.modules, mixers, strict=True))}
        if self.plan.by_place:
            inputs[OFFSETS] = positions - torch.arange(len(positions), device=positions.device)
        with (
            wrapped(self._wrappers),
            wrapped(self._compiled_layers),
            checkpointed(self.model) if checkpointing else nullcontext(),
            attention_named(IMPLEMENTATION, self.configs),
            rope_by_row(self.model, None if long is None else long[None]),
        ):
            output = call(
                input_ids=ids[None], position_ids=positions[None], use_cache=False, **inputs
            )
        if torch.is_grad_enabled():
            results = [t for t in tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad]
            torch.autograd.graph.register_multi_grad_hook(results, self._until_done, mode="any")
        return output

    def _until_done(self, _: Any) -> None:
        """Lets the modules see their mixers during a backward pass, which may recompute them.

        This serves any kind of checkpointing. A call that has no mixers runs as it always does.
        """
        patches = ExitStack()
        patches.enter_context(wrapped(self._wrappers))
        patches.enter_context(wrapped(self._compiled_layers))  # or it would save other tensors

        def done() -> None:
            patches.close()

        weakref.finalize(done, patches.close)  # the engine drops its callbacks if backward raises
        torch.autograd.Variable._execution_engine.queue_callback(done)
