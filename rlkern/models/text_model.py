"""The text model inside a checkpoint's class, which may also have towers for images or sound."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

_BODY = "rlkern_text_body"


def path_of(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, found in model.named_modules() if found is module)


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def _text_body(model: Any) -> nn.Module:
    """The outermost part that runs text alone, from the embeddings to the last hidden state."""
    text_config, head = type(model.config.get_text_config()), model.get_output_embeddings()
    part = model
    for name in path_of(model, model.get_input_embeddings()).split("."):
        part = getattr(part, name)
        textual = isinstance(part, PreTrainedModel) and type(part.config) is text_config
        if textual and head not in part.modules():
            return part
    return model.base_model


def point_at_text(model: Any) -> None:
    """Makes `model.base_model` the text body. In a multimodal class it is a wrapper around that."""
    if is_multimodal(model.config) or model.base_model is model:
        # Not a submodule, so no weight gets a second name.
        vars(model).update({_BODY: _text_body(model), "base_model_prefix": _BODY})


def _towers(module: nn.Module, kept: list[nn.Module], prefix: str = "") -> Iterator[str]:
    for name, child in module.named_children():
        if child in kept:
            continue
        if any(part in kept for part in child.modules()):
            yield from _towers(child, kept, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:
            yield prefix + name


def _put(model: nn.Module, path: str, module: nn.Module | None) -> None:
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, module)


def take_towers(model: Any) -> dict[str, nn.Module]:
    """Removes what is neither text body nor head from a multimodal model; returns it by path."""
    if not is_multimodal(model.config):
        return {}
    kept = [model.base_model, model.get_output_embeddings()]
    towers = {path: model.get_submodule(path) for path in _towers(model, kept)}
    for path in towers:
        _put(model, path, None)
    return towers


def make_whole(model: nn.Module, towers: dict[str, nn.Module]) -> None:
    """Undoes `take_towers` and `point_at_text`."""
    for path, tower in towers.items():
        _put(model, path, tower)
    if vars(model).pop(_BODY, None) is not None:
        del model.base_model_prefix
