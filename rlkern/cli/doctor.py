"""`rlkern doctor`: which back ends work here, and why the others do not."""

import sys
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from rlkern.kernels import backends
from rlkern.ops import linear_logprobs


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
            logprobs = linear_logprobs(hidden, weight, targets, backend=name).logprobs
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


def main(config: Config) -> None:
    gpu = torch.cuda.is_available()
    print(f"torch {torch.__version__}; GPU: {torch.cuda.get_device_name() if gpu else 'none'}")
    failed = False
    for name in backends.NAMES:
        device = torch.device("cuda" if gpu and name != "cpu" else "cpu")
        dtype = torch.bfloat16 if name == "triton-product" else torch.float32
        found = backends.obstacle(name, device, dtype)
        if found:
            no_gpu = not gpu and name != "cpu"
            print(f"{name:15}off: {_without_gpu(name) if no_gpu else found}")
            continue
        error = _error(name, device, dtype)
        passed = error < (1e-4 if dtype == torch.float32 else 2e-2)
        failed |= not passed
        print(f"{name:15}{'live' if passed else 'WRONG'} on {device}: error {error:.1e} in {dtype}")
    sys.exit(int(failed))
