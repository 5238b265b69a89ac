"""Counts, on a CPU, the kernels that a GPU would launch and the bytes that backward would keep.

An eager operator that computes is one launch. A compiled graph has one for each node of Inductor's
schedule, fused by Triton's rules; no code is generated, and the graph runs as it was traced.
Packed attention is counted as its flash form, with one launch for the flash kernel itself.
`TRITON_INTERPRET=1 python -m benchmarks.launches` counts one chunk of the head's losses.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import rlkern
from rlkern.kernels.head import matmuls, routes
from rlkern.kernels.packed_attention import Layout, Scoring
from rlkern.kernels.packed_attention.flash import TorchFlash

_FREE = ("empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "_unsafe_view")
_counters: list["_Counter"] = []


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.custom_only = False  # inside a graph, whose other launches are known

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = op.overloadpacket.__name__, op(*args, **kwargs or {})
        free = result is args[0] if name == "to" else op.is_view or name in _FREE
        if name.startswith("packed_attention"):
            self.launches += _flash_launches(name, args)
        elif op.namespace == "rlkern" or not (self.custom_only or free):
            self.launches[name] += 1
        return result


class _FlashOnMeta(_Counter):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves(args)):
            return super().__torch_dispatch__(op, types, args, kwargs)
        return op(*args, **kwargs or {})  # on the host


def _flash_launches(name: str, args: Any) -> Counter[str]:
    *tensors, keys, starts, host_starts = (x for x in args[:-3] if x is not None)
    layout = Layout(keys.to("meta"), starts.to("meta"), host_starts)
    tensors, scoring = [tensor.to("meta") for tensor in tensors], Scoring(*args[-3:])
    with _FlashOnMeta() as counter:
        if name.endswith("backward"):
            sums = tensors[-1].new_zeros(2, *tensors[2].shape)
            TorchFlash().backward(*tensors, layout, scoring, sums)
        else:
            TorchFlash().forward(*tensors[:3], layout, scoring)
    return counter.launches


def _schedule(graph: Any, inputs: list[Any], is_backward: bool = False, **_: Any) -> Counter[str]:
    fake_mode = torch._guards.detect_fake_mode(inputs)
    compile_fx._recursive_record_original_output_strides(graph)
    compile_fx.view_to_reshape(graph)
    with V.set_fake_mode(fake_mode), V.set_debug_handler(DebugContext()), torch.no_grad():
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx._recursive_post_grad_passes(graph, is_inference=False)
        lowering = GraphLowering(graph, inputs, fake_mode.shape_env, is_backward=is_backward)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            lowering._update_scheduler()
    launches: Counter[str] = Counter()
    for node in lowering.scheduler.nodes:
        if isinstance(node, scheduler.ExternKernelSchedulerNode):
            op = node.node.op_overload
            if op is not None and op.namespace != "rlkern" and not op.is_view:
                launches[op.overloadpacket.__name__] += 1
        elif not isinstance(node, scheduler.NopKernelSchedulerNode):
            launches["inductor"] += 1
    return launches


def _counted_graph(graph: Any, inputs: list[Any], **options: Any) -> Callable[..., Any]:
    traced = torch.fx.GraphModule(graph, torch.fx.Graph())
    traced.graph.output(traced.graph.graph_copy(graph.graph, {}))
    traced.recompile()
    launches = _schedule(graph, inputs, **options)

    def run(args: list[Any]) -> Any:
        for counter in _counters:
            counter.launches += launches
            counter.custom_only = True
        outputs = traced(*args)
        for counter in _counters:
            counter.custom_only = False
        return outputs

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


class CountingBackend:
    """A backend for `torch.compile` or `Compiler` that `count_launches` can see into."""

    def __init__(self) -> None:
        self.graphs = 0

    def __call__(self, graph: Any, inputs: list[Any]) -> Callable[..., Any]:
        self.graphs += 1
        settings = {"cpu_backend": "triton", "force_disable_caches": True}
        with config.patch(settings):
            return compile_fx.compile_fx(graph, inputs, inner_compile=_counted_graph)


def count_launches(function: Callable[[], Any]) -> Counter[str]:
    """The launches of `function()` by operator. It is called twice, the first time to compile."""
    function()
    with _Counter() as counter:
        _counters.append(counter)
        try:
            function()
        finally:
            _counters.remove(counter)
    return counter.launches


def count_head_launches(function: Callable[[], Any]) -> Counter[str]:
    """The launches of a call of the head that runs in Triton's interpreter, as on a GPU.

    A matmul is one launch whatever its dtypes, and so is a read of values on the host.
    """
    from triton.runtime.interpreter import InterpretedFunction

    counter = _Counter()

    def as_one(stock: Callable[..., Any], name: str = "") -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            counter.launches[name or args[0].fn.__name__] += 1
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                return stock(*args, **options)

        return call

    with ExitStack() as stack:
        for owner, name, replacement in (
            (matmuls, "matmul_dtype", lambda dtype, device: dtype),
            (matmuls, "multiply", as_one(matmuls.multiply, "mm")),
            (Tensor, "is_cpu", False),
            (Tensor, "tolist", as_one(Tensor.tolist, "read")),
            (InterpretedFunction, "run", as_one(InterpretedFunction.run)),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        with counter:
            function()
    return counter.launches


def loss_launches(
    loss: str, *, tokens: bool, counted: bool = False, autocast: bool = False, **options: Any
) -> Counter[str]:
    """One bf16 chunk with a mask and a trainable head, from the call to the gradients.

    `tokens` is `Route.tokens`, and `counted` gives `num_tokens`. `autocast` has fp32 inputs.
    """
    dtype = torch.float32 if autocast else torch.bfloat16
    leaves = [torch.randn(shape, dtype=dtype).requires_grad_() for shape in ((2, 3, 16), (64, 16))]
    targets, mask = torch.randint(64, (2, 3)), torch.tensor([[False, True, True]] * 2)
    given = [*leaves, targets, mask, *[torch.tensor([1.0, -1.0])] * (loss == "grpo")]
    options |= {"num_tokens": 4} if counted else {}

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, autocast):
            out = getattr(rlkern, f"{loss}_loss")(*given, backend="triton", **options)
        out.loss.backward()

    with patch.object(routes, "choose", lambda *_: routes.Route("triton", tokens=tokens)):
        return count_head_launches(step)


def saved_bytes(function: Callable[[], Any], model: torch.nn.Module) -> int:
    """The memory that `function()` leaves saved for backward, besides the model's weights."""
    storages: dict[int, Any] = {}

    def keep(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        function()
    for weight in model.parameters():
        storages.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


if __name__ == "__main__":
    for loss in ("grpo", "sft"):
        for case in ({}, {"counted": True}, {"counted": True, "autocast": True}):
            untuned, tuned = (loss_launches(loss, tokens=each, **case) for each in (False, True))
            print(f"{loss} {list(case)}: {untuned.total()} untuned, {tuned.total()} {dict(tuned)}")
