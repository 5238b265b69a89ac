"""Checks, on a few tokens and on the model's device, that the fast paths give its own results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlkern.head.checks import is_sharded
from rlkern.models.compiling import Compiler
from rlkern.models.forward import PackedModel
from rlkern.models.lm_head import output_logits
from rlkern.models.padding import pad
from rlkern.models.survey import survey

SEQUENCES = [(1, 2, 3, 4, 3), (2, 4), (1, 2, 3, 4, 2), (3, 1, 1, 2)]
FAILURES = (AssertionError, AttributeError, LookupError, TypeError, ValueError, RuntimeError)


def close(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two results differ by no more than a model that computes in `dtype` rounds."""
    tolerance = 5e-2 if dtype.itemsize < 4 else 1e-2 if found.is_cuda else 1e-3  # allows for TF32
    return bool((found.float() - expected).norm() <= tolerance * expected.float().norm())


def same_logits(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    found, expected = (z.float() - z.float().mean(1, keepdim=True) for z in (found, expected))
    return close(found, expected, dtype)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradient; each module's mode is put back afterwards."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _matches(packed: PackedModel, call: Any, device: torch.device, dtype: torch.dtype) -> bool:
    ids, mask = pad(SEQUENCES, device)
    plain = output_logits(call(input_ids=ids, attention_mask=mask.long(), use_cache=False))
    inputs, paths = packed.pack(SEQUENCES, list(map(len, SEQUENCES)), device)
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
            with _evaluating(model):
                found = survey(model, call, device)
            if isinstance(found, str):
                return found
            packed = PackedModel(model, found[0])
            with _evaluating(model):
                same = _matches(packed, call, device, found[1])
    except torch.OutOfMemoryError:
        raise
    except FAILURES as error:
        return f"a packed pass raises {type(error).__name__}: {error}".splitlines()[0]
    return packed if same else "a packed pass does not give its own logits"


def _states_and_gradients(packed: PackedModel, root: Any, device: torch.device) -> list[Tensor]:
    """The hidden states, and this rank's part of the gradients of the first trained matrices."""
    # A row that starts with the padding token's zeros has gradients that overflow in a deep model.
    padding = getattr(packed.model.get_input_embeddings(), "padding_idx", None)
    sequences = [(6 if padding == 5 else 5, *sequence * 4) for sequence in SEQUENCES]
    inputs, _ = packed.pack(sequences, list(map(len, sequences)), device)
    with torch.enable_grad():
        hidden = root(lambda: packed.hidden(*inputs))
        weights = torch.arange(hidden.numel(), device=hidden.device).view_as(hidden).sin()
        loss = (hidden * weights).sum()
    if loss.requires_grad:
        with torch.autocast(device.type, enabled=False):
            loss.backward()
    trained = [p for p in packed.model.parameters() if p.grad is not None and p.dim() > 1]
    grads: list[Any] = [weight.grad for weight in trained[:8]]
    packed.model.zero_grad()
    parts = [(grad.to_local() if is_sharded(grad) else grad).flatten().float() for grad in grads]
    return [hidden.detach(), *([torch.cat(parts)] if parts else [])]


def check_compiled(
    packed: PackedModel, root: Any, device: torch.device, dtype: torch.dtype, compiler: Compiler
) -> None:
    """Gives `packed` the compiler, marked as failed unless it gives the results of eager layers.

    `root(function)` runs a pass. Every rank calls this together.
    """
    expected = _states_and_gradients(packed, root, device)
    if packed.use(compiler):
        pairs = zip(_states_and_gradients(packed, root, device), expected, strict=True)
        if not (compiler.failure or all(close(a, b, dtype) for a, b in pairs)):
            compiler.failure = "compiled layers do not give the results of eager ones"
