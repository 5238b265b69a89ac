"""The built-in sampling engine: it loads the weights, and chooses and checks how to decode.

It does not use `generate`, so a model's own generation config cannot change the settings.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from rlkern.kernels import attention
from rlkern.kernels.attention.reference import Attend
from rlkern.kernels.graphs import Graphs
from rlkern.kernels.tapes import Tapes
from rlkern.kernels.tensors import autocast_dtype
from rlkern.models.compiling import Compiler
from rlkern.models.forward import PackedModel
from rlkern.models.joining import Joiner
from rlkern.models.lm_head import unsupported
from rlkern.models.mixers import Attention, Layer
from rlkern.models.paged import PagedDecoder
from rlkern.models.patching import replace_forward
from rlkern.models.policy import bind
from rlkern.rollout.agreement import disagreement, sample_turns
from rlkern.rollout.sampler import Batched, Completion, Meter, Request, Sampling, Source, generate
from rlkern.rollout.scheduler import BLOCK, Limits, Scheduler
from rlkern.rollout.steps import Steps
from rlkern.rollout.waves import Waves

_CPU_CACHE_BYTES = 4 << 30  # not what is free, which would keep a run from resuming bit for bit
_TAPE_PATIENCE = 4  # steps at one batch size before it is recorded
_GPU_ROWS = 256
GPU_SHARE = 0.8  # of its free memory. The rest is for prefills, logits and reward models


class Route(NamedTuple):
    """One way to decode."""

    name: str
    attend: Attend | None  # None is padding and transformers' own cache
    rows: int = 64  # at a time, unless the user or the memory says otherwise
    burst: int = 1  # steps for each wait on the device. With more, a step draws inside its graph
    joins: bool = False  # the matmuls that share an input
    compiler: Compiler | None = None
    taped: bool = False  # on a CPU


def cache_bytes(device: torch.device) -> int:
    """The memory that a round's cache may take."""
    if device.type != "cuda":
        return _CPU_CACHE_BYTES
    stats = torch.cuda.memory_stats(device)
    # The allocator can give back its cached blocks, but not the gaps in those that are in use.
    cached = stats["reserved_bytes.all.current"] - stats["allocated_bytes.all.current"]
    free = torch.cuda.mem_get_info(device)[0] + cached - stats["inactive_split_bytes.all.current"]
    return int(GPU_SHARE * free)


def fit(decoder: PagedDecoder, route: Route, rows: int | None, memory: int) -> Limits:
    """Divides `memory` between recurrent state and slots."""
    row_bytes = 3 * decoder.state_bytes  # a running row's, and two that are kept for later turns
    rows = rows or max(1, min(route.rows, memory // 2 // max(1, row_bytes)))
    return Limits(rows, (memory - rows * row_bytes) // max(1, decoder.slot_bytes), route.burst)


def _shape(layer: Attention) -> tuple[Any, ...]:
    extras = layer.window or 0, layer.chunk or 0, layer.softcap or 0.0, layer.sinks
    return layer.heads, layer.key_heads, layer.head_dim, *extras


def _linear(kernel: Any, module: nn.Linear, x: Tensor) -> Tensor:
    return kernel(x, module.weight, module.bias)


class Engine:
    """Samples from a replica of the policy, with continuous batching over a paged cache.

    It takes the first of its routes that agrees with the model's own forward pass on this device,
    so every rank must build it together. Between rounds it holds no weights and no cache.
    """

    exact = True

    def __init__(self, source: Source, rows: int | None = None) -> None:
        self.source, self.rows, self.network = source, rows, source.replica()
        self.meter = Meter()
        self.most_slots: int | None = None  # a bound on the next rounds' cache, in tokens
        self._batch: Scheduler | Batched | None = None
        self._refusals: list[str] = []
        with self._weights(), self._running():
            self._dtype = autocast_dtype(self.network.head.linear.weight)
            self._kernels = attention.select("auto", self.network.device, self._dtype)
            if self._kernels.linear is not attention.reference.linear:
                for module in self.network.model.modules():
                    if type(module) is nn.Linear:
                        replace_forward(module, partial(_linear, self._kernels.linear))
            route = next(filter(self._passes, self._routes()), None)
        if not route:
            raise unsupported(self.network.model, f"it cannot be sampled ({self._refusals[-1]})")
        self.route = route
        self.path = "; ".join([f"rlkern's engine, with {self.route.name}", *self._refusals])
        self.meter.reset()

    @contextmanager
    def loaded(self) -> Iterator[None]:
        with self._weights(), self._round(self.source, self.route) as self._batch:
            try:
                yield
            finally:
                self._batch = None

    def advance(
        self, requests: Mapping[Hashable, Request], settings: Sampling
    ) -> dict[Hashable, Completion]:
        assert self._batch, "advance is called inside `loaded`"
        with self._running():
            return self._batch.advance(requests, settings)

    def generate(self, requests: Sequence[Request], settings: Sampling) -> list[Completion]:
        """One completion for each request, in order. No other row may be running."""
        return generate(self, requests, settings)

    def metrics(self) -> dict[str, float]:
        return self.meter.read()

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.inference_mode(), self.source.autocast():
            yield

    @contextmanager
    def _weights(self) -> Iterator[None]:
        bind(self.network.model, dict(self.source.weights()))
        try:
            yield
        finally:
            bind(self.network.model, None)

    def _routes(self) -> Iterator[Route]:
        """The fastest first. On a GPU, the last paged one is what has run on an H100."""
        if not (packed := self.network.packed):
            self._refusals.append(f"no paged cache, because {self.network.why_plain}")
        else:
            proven = fast = Route(f"{self._kernels.NAME} attention", self._kernels.attend)
            if self._kernels.NAME == "Triton":
                name = "unsplit attention, a step at a time"
                proven = Route(name, self._kernels.attend, _GPU_ROWS)
                fast = self._in_bursts(packed.layers)
                if packed.compiled:  # by its own compiler, so that a failure leaves training alone
                    name = f"{fast.name} and compiled layers"
                    yield fast._replace(name=name, compiler=Compiler())
            elif self._kernels.NAME == "C++":
                fast = proven._replace(name="C++ attention and taped steps", taped=True)
            yield from dict.fromkeys([fast, proven])
        yield Route("padded batches", None)

    def _in_bursts(self, layers: Sequence[Layer]) -> Route:
        shapes = [_shape(layer) for layer in layers if isinstance(layer, Attention)]
        kind, kernel = "split", attention.split_kernel(self.network.device, self._dtype, shapes)
        if isinstance(kernel, str):
            self._refusals.append(f"no split attention, because {kernel}")
            kind, kernel = "unsplit", self._kernels.attend
        return Route(f"{kind} attention in bursts", kernel, _GPU_ROWS, BLOCK, joins=True)

    def _passes(self, route: Route) -> bool:
        self.graphs = Graphs(self.network.device)
        try:
            reason = self._fault(route)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's code, Triton and the compiler raise all kinds
            first_line = str(error).strip().partition("\n")[0]
            reason = f"it failed ({type(error).__name__}: {first_line})"
        if reason:
            self._refusals.append(f"no {route.name}, because {reason}")
        return not reason

    def _fault(self, route: Route) -> str | None:
        if route.joins:
            ids = torch.ones(1, 2, dtype=torch.long, device=self.network.device)
            run = partial(self.network.model.base_model, input_ids=ids, use_cache=False)
            self._joiner = Joiner(self.network.model, run)
        endless: Any = SimpleNamespace(eos_ids=())
        with self._round(endless, route, patience=0) as batch:
            drawn = partial(generate, batch, settings=Sampling())
            sampled = sample_turns(drawn, self.network, self._dtype)
        if route.taped and not batch.steps.graphs.enabled:
            return "a step's work depends on its values"
        if route.compiler and route.compiler.failure:
            return route.compiler.failure
        return disagreement(sampled, self.network, self._dtype)

    @contextmanager
    def _round(self, source: Source, route: Route, patience: int = _TAPE_PATIENCE) -> Iterator[Any]:
        """What `advance` goes to, with nothing in it from an earlier round."""
        if route.attend is None:
            yield Batched(Waves(source, self.network), self.rows, route.name, self.meter)
            return
        cast(PackedModel, self.network.packed).use(route.compiler)
        with ExitStack() as patches:
            with self._running():
                if route.joins:
                    patches.enter_context(self._joiner.joined())
                decoder = PagedDecoder(self.network, route.attend)
            limits = fit(decoder, route, self.rows, cache_bytes(self.network.device))
            limits = limits._replace(slots=min(limits.slots, self.most_slots or limits.slots))
            graphs: Graphs | Tapes = self.graphs
            if route.taped:
                graphs = Tapes(patience, {torch.ops.aten.rms_norm.default: self._kernels.rms_norm})
            steps = Steps(decoder, graphs, draws_in_graph=route.burst > 1)
            scheduler = Scheduler(source, steps, limits, self.meter)
            try:
                yield scheduler
            finally:
                scheduler.close()
