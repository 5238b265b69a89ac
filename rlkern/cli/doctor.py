"""`rlkern doctor`: which back ends work here in each dtype, and why the others do not."""

import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from rlkern.kernels import backends, resolve_device
from rlkern.kernels.head import routes
from rlkern.ops import linear_logprobs

# The largest error that passes, relative to float64.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 4e-3}


@dataclass(frozen=True)
class Config:
    pass


def _error(name: str, device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative error of log-probs and gradients on a small case, against float64."""
    generator = torch.Generator().manual_seed(0)
    given = [torch.randn(rows, 16, generator=generator).to(device, dtype) for rows in (9, 1025)]
    targets = torch.randint(1025, (9,), generator=generator).to(device)
    results = []
    for exact in (False, True):
        hidden, weight = ((t.double() if exact else t).detach().requires_grad_() for t in given)
        if exact:
            logprobs = (hidden @ weight.T).log_softmax(1).gather(1, targets[:, None])[:, 0]
        else:
            options: dict[str, Any] = {"memory_budget": 1 << 14, "backend": name}  # several chunks
            logprobs = linear_logprobs(hidden, weight, targets, **options).logprobs
        results.append([logprobs.detach(), *torch.autograd.grad(logprobs.sum(), [hidden, weight])])
    errors = [(ours - exact).norm() / exact.norm() for ours, exact in zip(*results, strict=True)]
    return torch.stack(errors).max().item()


def _without_gpu(name: str) -> str:
    """Says what else is missing, for someone who builds here and runs elsewhere."""
    if name == "cuda":
        missing = "" if find_spec("rlkern._cuda") else ", and rlkern was built without nvcc"
    else:
        missing = "" if find_spec("triton") else ", and Triton is not installed"
    return f"torch sees no GPU{missing}"


def _check(name: str, device: torch.device, dtype: torch.dtype) -> tuple[bool, str]:
    """Whether the back end is right in this dtype, and what to print for it."""
    label = str(dtype).removeprefix("torch.")
    try:
        error = _error(name, device, dtype)
    except Exception as failure:  # a compiler's or a driver's, and the other checks still matter
        return False, f"{label} FAILS ({type(failure).__name__}: {' '.join(str(failure).split())})"
    passed = error < _TOLERANCES[dtype]
    return passed, f"{label} error {error:.1e}{'' if passed else ' IS TOO LARGE'}"


def _choices(device: torch.device) -> list[str]:
    """What `backend="auto"` uses for each head on this GPU."""
    if routes.listed(device, None):
        return ["routes: those of the table that RLKERN_ROUTES names"]
    if routes.tuning_is_off():
        return ["routes: untuned, because RLKERN_TUNE is 0"]
    lines = [f"route for {shape}: {route}" for shape, route in routes.all_cached(device).items()]
    return lines or ["routes: none tuned yet; run rlkern tune --model NAME"]


def main(config: Config) -> None:
    gpu = torch.cuda.is_available()
    print(f"torch {torch.__version__}; GPU: {torch.cuda.get_device_name() if gpu else 'none'}")
    failed = False
    for name in backends.NAMES:
        device = torch.device("cuda" if gpu and name != "cpu" else "cpu")
        dtypes = [torch.bfloat16] if name == "triton-product" else list(_TOLERANCES)
        if reason := backends.obstacle(name, device, dtypes[0]):
            no_gpu = not gpu and name != "cpu"
            print(f"{name:15}off: {_without_gpu(name) if no_gpu else reason}")
            continue
        passed, reports = zip(*(_check(name, device, dtype) for dtype in dtypes), strict=True)
        failed |= not all(passed)
        print(f"{name:15}{'live' if all(passed) else 'WRONG'} on {device}: {', '.join(reports)}")
    if gpu:
        print("\n".join(_choices(resolve_device())))
    sys.exit(int(failed))
