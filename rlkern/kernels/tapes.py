"""What a CUDA graph does for a GPU, on a CPU: a function's kernels, replayed on fixed buffers.

A replay runs none of the function's Python, makes no views and allocates nothing. That would take
as long as the matmuls in a decoding step of few rows.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided)
_NOT_REPLAYABLE = {Tag.data_dependent_output, Tag.dynamic_output_shape, Tag.inplace_view}
_thread = threading.local()


@dataclass
class _Temporary:
    """A tensor that the function made, or a view of one. Its memory is not kept."""

    memory: StorageWeakRef
    dtype: torch.dtype
    layout: tuple[Any, ...]  # offset, shape and strides


class _Call(NamedTuple):
    function: Any  # an operator, or compiled code that takes addresses
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[Any]  # none if it only changes its arguments


def _mapped(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        return [_mapped(kind, function, part) for part in value]
    if isinstance(value, dict):
        return {name: _mapped(kind, function, part) for name, part in value.items()}
    return value


def _leaves(kind: type, value: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(kind, found.append, value)
    return found


def call_native(function: Callable[..., None], *arguments: Any) -> None:
    """Calls compiled code with each tensor as its address, in a way that a tape can record."""
    if recorder := getattr(_thread, "recorder", None):
        recorder.add(function, arguments, {}, [])
    function(*_mapped(Tensor, Tensor.data_ptr, arguments))


@cache
def _is_composite(operator: Any) -> bool:
    return operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


class _Recorder(TorchDispatchMode):
    def __init__(self, substitutes: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.substitutes, self.replayable = substitutes, True
        self.calls: list[_Call] = []
        self.sizes: dict[StorageWeakRef, int] = {}  # of the memory that the function allocated

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator is aten.lift_fresh.default:  # a constant, which the function may yet change
            operator = aten.clone.default
        if _is_composite(operator):  # only its parts say whether it is a view, or reads values
            with self:
                return self.substitutes.get(operator, operator.decompose)(*args, **kwargs)
        result = operator(*args, **kwargs)
        if operator.is_view or operator is aten.detach_.default:
            return result
        if operator is aten.index.Tensor:
            self.replayable &= all(index.itemsize > 1 for index in _leaves(Tensor, args[1]))
        else:
            self.replayable &= _NOT_REPLAYABLE.isdisjoint(operator.tags)
        given = {tensor.untyped_storage() for tensor in _leaves(Tensor, (args, kwargs))}
        outputs = _leaves(Tensor, result)
        fresh = {tensor.untyped_storage() for tensor in outputs} - given
        self.sizes |= {StorageWeakRef(storage): storage.nbytes() for storage in fresh}
        if operator._schema.is_mutable or (fresh and operator.overloadpacket not in _ALLOCATIONS):
            self.add(operator, args, kwargs, outputs if fresh else [])
        return result

    def add(self, *call: Any) -> None:
        self.calls.append(_Call(*_mapped(Tensor, self.described, call)))

    def described(self, tensor: Tensor) -> Tensor | _Temporary:
        if (memory := StorageWeakRef(tensor.untyped_storage())) not in self.sizes:
            return tensor
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return _Temporary(memory, tensor.dtype, layout)


class _Reads(TorchFunctionMode):
    """Sees the ways of reading a CPU tensor that are not operators."""

    seen = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.seen |= function in (Tensor.tolist, Tensor.numpy, Tensor.__array__)
        return function(*args, **kwargs or {})


@cache
def _out_variant(operator: Any) -> Any:
    """The overload that also takes `out`, or None."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    packet, wanted = operator.overloadpacket, [*signature(operator), ("out", "Tensor")]
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((overload for overload in overloads if signature(overload) == wanted), None)


def _into(outputs: list[Tensor], run: Callable[[], Any]) -> None:
    for output, value in zip(outputs, _leaves(Tensor, run()), strict=True):
        output.copy_(value)


def _bound(call: _Call) -> Callable[[], Any]:
    function, args, kwargs, outputs = call
    if not isinstance(function, torch._ops.OpOverload):
        return partial(function, *_mapped(Tensor, Tensor.data_ptr, args))
    if len(outputs) == 1 and (variant := _out_variant(function)):
        return partial(variant, *args, **kwargs, out=outputs[0])
    run = partial(function, *args, **kwargs)
    return partial(_into, outputs, run) if outputs else run


class _Tape:
    """Each temporary gets a buffer that an earlier one has left, so that they stay in cache."""

    def __init__(self, recorder: _Recorder, result: Tensor) -> None:
        uses = [*recorder.calls, recorder.described(result)]
        memories = [dict.fromkeys(t.memory for t in _leaves(_Temporary, use)) for use in uses]
        last = {memory: index for index, used in enumerate(memories) for memory in used}
        free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)  # by size
        buffers: dict[StorageWeakRef, torch.UntypedStorage] = {}
        for index, used in enumerate(memories):
            for memory in (memory for memory in used if memory not in buffers):
                size = recorder.sizes[memory]
                buffers[memory] = free[size].pop() if free[size] else torch.UntypedStorage(size)
            for memory in (memory for memory in used if last[memory] == index):
                free[recorder.sizes[memory]].append(buffers[memory])

        def placed(temporary: _Temporary) -> Tensor:
            empty = torch.empty(0, dtype=temporary.dtype, device="cpu")
            return empty.set_(buffers[temporary.memory], *temporary.layout)

        *self.calls, self.result = _mapped(_Temporary, placed, uses)  # keeps the addresses valid
        self.kernels = [_bound(_Call(*call)) for call in self.calls]

    def __call__(self) -> Tensor:
        for kernel in self.kernels:
            kernel()
        return self.result


class Tapes:
    """As `graphs.Graphs`: a result lasts until its function runs again, and inputs must not move.

    A recording costs a few runs, so a function first runs `patience` times as it is. One that reads
    its tensors' values, as some experts' routing does, always runs as it is. Recording takes
    composite operators apart, or calls their `substitutes`.
    """

    def __init__(self, patience: int, substitutes: Mapping[Any, Callable[..., Any]]) -> None:
        self.enabled, self.patience, self.substitutes = True, patience, substitutes

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        runs, tape = 0, None

        def run() -> Tensor:
            nonlocal runs, tape
            runs += 1
            if tape or not self.enabled or runs <= self.patience:
                return (tape or function)()
            _thread.recorder = recorder = _Recorder(self.substitutes)
            try:
                with _Reads() as reads, recorder:
                    result = function()
            finally:
                _thread.recorder = None
            self.enabled = recorder.replayable and not reads.seen
            tape = _Tape(recorder, result) if self.enabled else None
            return result

        return run
