"""The one way in which rlkern changes what a module does, and the way back.

A patch is set on the instance, so the class, the weights and their names stay as they are. Patches
stack, and a deep copy of a patched model is patched in the same way, on its own modules.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


class _Patch:
    """Its method `forward` is the patch.

    torch.compile knows a method by its code, so patched layers share a graph. A `partial` it knows
    by identity, at least in torch 2.11.
    """

    def __init__(self, call: Callable[..., Any], below: Any) -> None:
        self.call, self.below = call, below  # `below` is what the instance held before, or None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


def _slot(module: nn.Module) -> str:
    """accelerate's device hooks wrap `forward`, and keep the module's under another name."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def current_forward(module: nn.Module) -> Any:
    """What a call of the module runs now, inside any hooks."""
    return getattr(module, _slot(module), None)


def _install(module: nn.Module, patch: Callable[..., Any]) -> None:
    vars(module)[_slot(module)] = _Patch(patch, vars(module).get(_slot(module))).forward


def _uninstall(module: nn.Module) -> None:
    below = vars(module).pop(_slot(module)).__self__.below
    if below is not None:
        vars(module)[_slot(module)] = below


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """From now on `module(*args)` runs `forward(module, *args)`."""
    _install(module, partial(forward, module))


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """From now on `module(*args)` runs `wrapper(inner, *args)`, where `inner` is what it ran."""
    # Not the bound method, by whose identity torch.compile would tell each call from the last.
    inner = vars(module).get(_slot(module)) or partial(type(module).forward, module)
    _install(module, partial(wrapper, inner))


@contextmanager
def replaced(modules: Iterable[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    """`replace_forward` for the length of a block.

    It runs inside each module's call, where FSDP and offloading have the module's weights.
    """
    with ExitStack() as undo:
        for module in modules:
            replace_forward(module, forward)
            undo.callback(_uninstall, module)
        yield


@contextmanager
def wrapped(wrappers: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """`wrap_forward` for the length of a block, with a wrapper for each module."""
    with ExitStack() as undo:
        for module, wrapper in wrappers.items():
            wrap_forward(module, wrapper)
            undo.callback(_uninstall, module)
        yield


def configs_of(model: nn.Module) -> list[Any]:
    found = (vars(module).get("config") for module in model.modules())
    return list({id(c): c for c in found if isinstance(c, PreTrainedConfig)}.values())


@contextmanager
def attention_named(name: str, configs: Iterable[Any]) -> Iterator[None]:
    """Sets each config alone: the public property would also overwrite its sub-configs."""
    before = [(config, config._attn_implementation) for config in configs]
    try:
        for config, _ in before:
            config._attn_implementation_internal = name
        yield
    finally:
        for config, implementation in before:
            config._attn_implementation_internal = implementation
