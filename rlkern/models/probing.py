"""Checks, on a few tokens and on the model's device, that the fast paths give its own results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlkern.models.compiling import Compiler
from rlkern.models.forward import PackedModel
from rlkern.models.lm_head import output_logits
from rlkern.models.padding import pad
from rlkern.models.patching import wrapped
from rlkern.models.prefixes import Tokens
from rlkern.models.survey import survey

_SEQUENCES = [(1, 3), (0, 1, 2, 3, 2), (0, 1, 2, 3, 1), (2, 0, 0, 1)]
_FAILURES = (AssertionError, AttributeError, LookupError, TypeError, ValueError, RuntimeError)


def probe_sequences(model: Any) -> list[Tokens]:
    """Ordinary tokens. After special ones, which come first, trained models amplify rounding."""
    first = min(1000, model.config.get_text_config().vocab_size // 2)
    return [tuple(first + token for token in sequence) for sequence in _SEQUENCES]


def _same_rows(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two [tokens, width] results differ only as a model that computes in `dtype` rounds.

    In 16 bits a few tokens can move far, as when a router picks another expert, so the median
    counts. Mixing the wrong tokens moves most of them.
    """
    found, expected = found.float(), expected.float()
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    if dtype.itemsize < 4:
        return bool(errors.median() <= 5e-2)
    return bool(errors.max() <= (1e-2 if found.is_cuda else 1e-3))  # allows for TF32


def same_logits(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    found, expected = found.float(), expected.float()
    return _same_rows(found - found.mean(1, True), expected - expected.mean(1, True), dtype)


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """A block with no gradient, after which each module's mode is put back."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = training
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _matches(packed: PackedModel, call: Any, device: torch.device, dtype: torch.dtype) -> bool:
    sequences = probe_sequences(packed.model)
    ids, mask = pad(sequences, device)
    plain = output_logits(call(input_ids=ids, attention_mask=mask.long(), use_cache=False))
    inputs, paths = packed.pack(sequences, list(map(len, sequences)), device)
    logits = output_logits(packed.run(call, *inputs))[0]
    rows = [row for path in paths for row in path.tolist()]
    return same_logits(logits[rows], plain[mask.to(plain.device)], dtype)


def probe_packing(
    model: Any, device: torch.device, call: Callable[..., Any] | None = None
) -> PackedModel | str:
    """The model in its packed form, or why it has none. Every rank calls this together.

    `call` runs the model, if the model cannot be called as it is.
    """
    call = call or model
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            with in_mode(model, training=False):
                found = survey(model, call, device)
            if isinstance(found, str):
                return found
            packed = PackedModel(model, found[0])
            with in_mode(model, training=False):
                same = _matches(packed, call, device, found[1])
    except torch.OutOfMemoryError:
        raise
    except _FAILURES as error:
        return f"a packed pass raises {type(error).__name__}: {error}".splitlines()[0]
    return packed if same else "a packed pass does not give its own logits"


def _with_gradients(output: Any, inputs: list[Tensor]) -> list[Tensor]:
    """A layer's output and its input's gradient as [tokens, H], then its weights' gradients."""
    hidden = output if isinstance(output, Tensor) else output[0]
    upstream = torch.arange(hidden.numel(), device=hidden.device).sin().to(hidden).view_as(hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        grad, *weights = torch.autograd.grad(hidden, inputs, upstream, materialize_grads=True)
    return [hidden.detach()[0], grad[0], *weights]


def _same_layer(found: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> bool:
    pairs = list(zip(found, expected, strict=True))
    error = sum((a - b).float().norm() ** 2 for a, b in pairs[2:])
    size = sum(b.float().norm() ** 2 for _, b in pairs[2:])
    tolerance = 0.2 if dtype.itemsize < 4 else 1e-2  # of a sum over tokens, which has no median
    return all(_same_rows(a, b, dtype) for a, b in pairs[:2]) and error <= tolerance**2 * size


def check_compiled(
    packed: PackedModel, root: Any, device: torch.device, dtype: torch.dtype, compiler: Compiler
) -> None:
    """Gives `packed` the compiler, marked as failed unless it gives the results of eager layers.

    Each layer runs both ways on one input, so rounding does not grow with depth, and no gradient
    reaches a weight. `root(function)` runs a pass. Every rank calls this together.
    """

    def both(layer: nn.Module, compiled: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if not args or compiler.failure:
            return forward(*args, **kwargs)
        hidden = args[0].detach().requires_grad_()
        inputs = [hidden, *(weight for weight in layer.parameters() if weight.requires_grad)]
        output = forward(hidden, *args[1:], **kwargs)
        expected = _with_gradients(output, inputs)
        found = _with_gradients(compiled(forward, hidden, *args[1:], **kwargs), inputs)
        if not (compiler.failure or _same_layer(found, expected, dtype)):
            compiler.failure = "compiled layers do not give the results of eager ones"
        return output

    sequences = [sequence * 4 for sequence in probe_sequences(packed.model)]
    arguments, _ = packed.pack(sequences, list(map(len, sequences)), device)
    layers = compiler.wrappers(packed.model, packed.modules, packed.layers)
    checks = {layer: partial(both, layer, compiled) for layer, compiled in layers.items()}
    with torch.enable_grad(), wrapped(checks):
        root(lambda: packed.hidden(*arguments).detach())
    packed.use(compiler)
