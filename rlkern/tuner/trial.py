"""What the tuner runs in its child processes. Shapes and routes arrive as JSON."""

import math
import os
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlkern.kernels import head
from rlkern.kernels.head import distill, routes
from rlkern.kernels.head.contract import Rows, Transform
from rlkern.kernels.head.gradients import Inputs
from rlkern.kernels.head.routes import Route, Shape
from rlkern.kernels.head.rowwise import Teacher
from rlkern.objectives.distillation import divergence
from rlkern.ops import distill_loss, grpo_loss, linear_logprobs, sft_loss

CHECKED_ROWS = 261  # two tiles and a bit
CHECKED_BATCH = (5, 523)  # for the token kernels, two of whose blocks it overfills
TIMED_ROWS = 4096
_UNSTEADY = "its results change from call to call"
_GUARD = 8  # rows of NaN on each side of a tensor
_EXTREME = 4  # the first rows have logits that overflow a plain exponential


def _guarded(rows: int, columns: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix of NaN, and the middle `rows` of it."""
    whole = like.new_full((rows + 2 * _GUARD, columns), torch.nan)
    return whole, whole[_GUARD:-_GUARD]


class _Head:
    """Seeded inputs at the real width and vocabulary. Logits have a standard deviation of 3."""

    def __init__(self, device: torch.device, shape: Shape, rows: int) -> None:
        os.environ.pop("RLKERN_ROUTES", None)  # it would override the route on trial
        torch.manual_seed(0)
        like = torch.empty(0, device=device, dtype=getattr(torch, shape.dtype))
        self.hidden = _guarded(rows, shape.hidden, like)[1].normal_()
        self.weight = _guarded(shape.vocab, shape.hidden, like)[1].normal_(0, 3 / shape.hidden**0.5)
        self.taught = self.hidden + torch.randn_like(self.hidden) / 2
        self.bias = like.new_empty(shape.vocab).normal_() if shape.biased else None
        self.targets = torch.randint(shape.vocab, (rows,), device=device)
        self.targets[-1], self.targets[-2] = shape.vocab - 1, 0
        self.options: dict[str, Any] = {
            "bias": self.bias,
            "softcap": 30.0 if shape.capped else None,
        }
        self.transform = Transform.of(1, self.options["softcap"], 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """In fp32, with no rounding."""
        # Recomputed in backward, or every child would hold an fp32 copy of the head.
        project = partial(checkpoint, lambda x, w: x @ w.float().T, use_reentrant=False)
        wide = hidden.float()
        logits = torch.cat([project(wide, block) for block in self.weight.split(8192)], 1)
        return self.transform.apply(logits if self.bias is None else logits + self.bias)

    def scores(self, *, exact: bool = False) -> list[Tensor]:
        """Per-token results and gradients from each form that a chunk can take."""
        results, holes = [], self.targets.clone()
        holes[_EXTREME + 1] = -100
        for form in ("none", "factored", "logits"):
            hidden = self.hidden.detach().requires_grad_(form != "none")
            if exact:
                whole, scored = self.logits(hidden).log_softmax(1), holes >= 0
                logprobs = whole.gather(1, self.targets[:, None])[:, 0] * scored
                entropy: Any = -(whole.exp() * whole).sum(1) * scored
            else:
                options = {"entropy": form != "factored", **self.options}
                logprobs, entropy = linear_logprobs(hidden, self.weight, holes, **options)
            outputs = [logprobs] if form == "factored" else [logprobs, entropy]
            results += [output.detach() for output in outputs]
            if form != "none":
                results += torch.autograd.grad(torch.stack(outputs).sum(), hidden)
        return results

    def divergences(self, *, exact: bool = False) -> list[Tensor]:
        results: list[Tensor] = []
        for beta in (0.0, 0.3, 1.0):
            hidden = self.hidden.detach().requires_grad_()
            if exact:
                values = divergence(self.logits(hidden), self.logits(self.taught), beta)[0]
                loss = values.sum()
            else:
                loss, values, _ = self.distilled(hidden, self.weight, beta, normalizer=1)
            results += [values.detach(), *torch.autograd.grad(loss, hidden)]
        return results

    def distilled(self, hidden: Tensor, weight: Tensor, beta: float = 0.5, **more: Any) -> Any:
        more |= self.options | {f"teacher_{name}": value for name, value in self.options.items()}
        return distill_loss(hidden, weight, self.taught, self.weight, None, beta=beta, **more)

    def supervised(self, hidden: Tensor, weight: Tensor) -> Any:
        return sft_loss(hidden, weight, self.targets, None, **self.options)

    def keeps_to_its_block(self, route: Route) -> bool:
        """Whether scoring fills the block, and writes no row around it."""
        inputs = Inputs(self.hidden, self.weight, self.bias)
        given = ("auto", inputs, self.hidden.dtype, self.transform)
        if route.divergence:
            kernel = distill.select(*given, Teacher(inputs, self.transform), 0.5)
        else:
            kernel = head.select(*given, None, None)
        count, columns = len(self.hidden), kernel.columns
        whole, block = _guarded(count, columns + -columns % 64, self.hidden[:0].to(kernel.dtype))
        rows, form = Rows(slice(0, count), self.targets, False), kernel.can_factor
        chunk = kernel.score(
            rows, block[:, :columns], "factored" if form else "logits", again=False
        )
        guards = torch.cat([whole[:_GUARD], whole[-_GUARD:]])
        return bool(guards.isnan().all() and chunk.block.isfinite().all())


def _token_losses(device: torch.device, shape: Shape, route: Route | None) -> list[Tensor]:
    """All results of losses that take each branch of the token kernels, on a small vocabulary."""
    routes.pin(shape := shape._replace(vocab=min(shape.vocab, 1003)), route)
    data = _Head(device, shape, math.prod(CHECKED_BATCH))
    mask = torch.rand(CHECKED_BATCH, device=device) > 0.3
    targets = data.targets.view(CHECKED_BATCH)
    exact = data.logits(data.hidden).log_softmax(1).gather(1, data.targets[:, None]).view_as(mask)
    old = (exact + torch.randint_like(exact, -1, 2) / 2).where(mask, torch.nan)  # far from a clip
    advantages = torch.arange(len(mask), device=device) - 1.0
    options: Any = {"old_logprobs": old, "ref_logprobs": old - 1, "weights": old.sigmoid()}
    options |= {"loss_type": "grpo", "normalizer": mask.sum(), "num_tokens": int(mask.sum())}
    options |= {"beta": 1, "memory_budget": mask.numel() * shape.vocab // 2}  # several chunks

    def grpo(hidden: Tensor, weight: Tensor, mask: Tensor, wide: bool, **more: Any) -> Any:
        states = (hidden.float() if wide else hidden).unflatten(0, CHECKED_BATCH)
        with torch.autocast(device.type, hidden.dtype, states.dtype != hidden.dtype):
            return grpo_loss(states, weight, targets, mask, advantages, **data.options, **more)

    results, data.targets = [], targets.where(mask, -100).flatten()
    on_policy = partial(grpo, mask=mask, wide=False, skip_zero_advantage=True)
    for loss in (data.supervised, on_policy, partial(grpo, mask=mask.long(), wide=True, **options)):
        leaves = [tensor.detach().requires_grad_() for tensor in (data.hidden, data.weight)]
        value, logprobs, metrics = loss(*leaves)
        results += [value.detach(), logprobs, *(metrics[name] for name in sorted(metrics))]
        results += torch.autograd.grad(value * -64, leaves)
    return results


def _token_objection(device: torch.device, shape: Shape, route: Route) -> str | None:
    """The matmuls are the untuned route's, so the two may differ only by a rounding or two."""
    untuned, ours, again = (_token_losses(device, shape, each) for each in (None, route, route))
    for theirs, found in zip(untuned, ours, strict=True):
        error, size = (found.float() - theirs).abs().max(), theirs.abs().max()
        if not error <= size * (2**-6 if theirs.itemsize == 2 else 1e-3):
            return f"it is wrong: a result of {size:.2g} is {error:.2g} from the untuned one"
    return None if all(map(torch.equal, ours, again)) else _UNSTEADY


def objection(device: torch.device, shape_values: Any, route_values: Any) -> str | None:
    """Why the route must not be used, or None. It may err twice as much as the untuned one."""
    shape, route = Shape(*shape_values), Route.parse(*route_values)
    data = _Head(device, shape, CHECKED_ROWS)
    data.hidden[:_EXTREME] *= 30
    results = data.divergences if route.divergence else data.scores
    routes.pin(shape, None)
    exact, untuned = results(exact=True), results()
    routes.pin(shape, route)
    ours = results()
    for truth, theirs, found in zip(exact, untuned, ours, strict=True):
        for rows in (slice(_EXTREME), slice(_EXTREME, None)):
            error, allowed = ((t[rows].float() - truth[rows]).abs().max() for t in (found, theirs))
            if not error <= 2 * allowed + 1e-4 * (1 + truth[rows].abs().max()):
                return f"it is wrong: its error is {error:.2g}, and the untuned one {allowed:.2g}"
    if not all(all(map(torch.equal, ours, results())) for _ in range(2)):
        return _UNSTEADY
    if not data.keeps_to_its_block(route):
        return "it writes outside its block, or leaves a gap"
    return _token_objection(device, shape, route) if route.tokens else None


def _step(
    shape: Shape, route: Route | None, loss: Callable[..., Any], leaves: list[Tensor]
) -> tuple[float, list[Tensor]]:
    """The seconds of one forward and backward, with its per-token results and dX."""
    routes.pin(shape, route)
    start = time.perf_counter()
    value, per_token, _ = loss(*leaves)
    hidden_grad = torch.autograd.grad(value, leaves)[0]
    if hidden_grad.is_cuda:
        torch.cuda.synchronize(hidden_grad.device)
    return time.perf_counter() - start, [per_token.float(), hidden_grad.float()]


def _speedup(data: _Head, shape: Shape, route: Route) -> float | None:
    leaves = [tensor.detach().requires_grad_() for tensor in (data.hidden, data.weight)]
    loss = data.distilled if route.divergence else data.supervised
    untuned, tried = (partial(_step, shape, each, loss, leaves) for each in (None, route))
    pairs = zip(untuned()[1], tried()[1], strict=True)  # the first calls also warm up
    agrees = all((a - b).norm() <= 0.03 * a.norm() for a, b in pairs)
    return median(untuned()[0] / tried()[0] for _ in range(5)) if agrees else None


def timings(device: torch.device, shape_values: Any, route_values: Any) -> list[float | None]:
    """How many times faster than untuned a whole call is on each route; None if it disagrees."""
    shape = Shape(*shape_values)
    data = _Head(device, shape, TIMED_ROWS)
    speedups: list[float | None] = []
    for route in (Route.parse(*values) for values in route_values):
        ratio = _speedup(data, shape, route)
        # A full chunk's matmuls hide what launches cost. There they need only be no slower.
        if route.tokens and ratio and ratio >= 0.99:
            short = _speedup(_Head(device, shape, TIMED_ROWS // 16), shape, route)
            ratio = short and max(ratio, short)
        speedups.append(ratio)
    return speedups
