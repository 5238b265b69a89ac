"""rlkern, the bare matmuls and each peer, as one forward and backward step on the same data.

Peers that score tokens get only the unmasked rows, which is their best case.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlkern.cli.bench.cases import BETA, SIMPO_MARGIN, Data
from rlkern.integrations import liger as our_modules
from rlkern.kernels.head.matmuls import matmul_dtype
from rlkern.ops import distill_loss, dpo_loss, grpo_loss, sft_loss


class Outcome(NamedTuple):
    logprobs: Tensor | None = None
    hidden_grad: Tensor | None = None


Step = Callable[[], Outcome]


class UnsupportedError(Exception):
    pass


def _refuse(data: Data, *options: str) -> None:
    for name in options:
        if getattr(data.case, name):
            raise UnsupportedError(f"has no {name}")


def _refuse_teacher(data: Data) -> None:
    if data.case.loss == "distill":
        raise UnsupportedError("has no teacher")


def _backward(data: Data, loss: Tensor, logprobs: Tensor | None = None) -> Outcome:
    return Outcome(logprobs, torch.autograd.grad(loss, data.leaves)[0])


def bare(data: Data) -> Step:
    """The loss's matmuls alone, into buffers that exist, in the device's faster dtype."""
    dtype = matmul_dtype(data.hidden.dtype, data.device)
    x, w = data.hidden.detach()[data.mask].to(dtype), data.weight.detach().to(dtype)
    w = torch.nn.functional.pad(w, (0, 0, 0, -len(w) % 64))  # a library is slow on odd sizes
    logits = x.new_empty(len(x), len(w))
    x_grad, w_grad = torch.empty_like(x), None if data.case.frozen else torch.empty_like(w)

    def step() -> Outcome:
        if data.case.loss == "distill":
            torch.mm(x, w.T, out=logits)  # the teacher's
        torch.mm(torch.mm(x, w.T, out=logits), w, out=x_grad)
        if w_grad is not None:
            torch.mm(logits.T, x, out=w_grad)
        return Outcome()

    return step


def _module(data: Data, home: Any) -> Step:
    """A preference loss by Liger's interface, from Liger or from rlkern."""
    _refuse(data, "softcap", "support")
    labels, loss = data.targets.where(data.mask, -100), data.case.loss
    if loss == "kto":
        kto, liked = (
            home.LigerFusedLinearKTOLoss(beta=BETA, average_log_prob=True),
            data.advantages > 0,
        )
        return lambda: _backward(data, kto(data.hidden, data.weight, labels, None, liked)[0])
    name, settings = {
        "dpo": ("DPO", {"use_ref_model": False, "average_log_prob": True}),
        "orpo": ("ORPO", {}),
        "simpo": ("SimPO", {"gamma": SIMPO_MARGIN}),
        "cpo": ("CPO", {"average_log_prob": True}),
    }[loss]
    kind = getattr(home, f"LigerFusedLinear{name}Loss")
    module = kind(beta=BETA, compute_nll_loss=False, **settings)  # type: ignore[arg-type]
    return lambda: _backward(data, module(data.weight, data.hidden, labels)[0])


def fused(data: Data, backend: str = "auto", **options: Any) -> Step:
    if data.case.loss in ("kto", "orpo", "simpo", "cpo"):
        if backend != "auto":
            raise UnsupportedError("Liger's interface takes no back end")
        return _module(data, our_modules)
    if data.case.loss == "distill":
        options |= {"softcap": data.case.softcap, "teacher_softcap": data.case.softcap}
        models = (data.hidden, data.weight, data.given, data.teacher_weight)

        def distilled() -> Outcome:
            out = distill_loss(*models, data.mask, beta=0.5, backend=backend, **options)
            return _backward(data, out.loss, -out.divergences)

        return distilled
    inputs = (data.hidden, data.weight, data.targets, data.mask)
    options |= {"softcap": data.case.softcap, "support": data.support, "backend": backend}
    ref = torch.zeros_like(data.advantages)

    def step() -> Outcome:
        if data.case.loss == "dpo":
            out = dpo_loss(*inputs, ref, beta=BETA, length_normalize=True, **options)
        elif data.case.loss == "sft":
            out = sft_loss(*inputs, **options)
        else:
            out = grpo_loss(*inputs, data.advantages, skip_zero_advantage=True, **options)
        return _backward(data, out.loss, out.logprobs)

    return step


def _per_token(
    data: Data, score: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
) -> Step:
    kept = data.mask.flatten().nonzero()[:, 0] if data.case.masked else slice(None)
    targets = data.given.flatten(0, 1)[kept]
    support = None if data.support is None else data.support.flatten(0, 1)[kept]

    def step() -> Outcome:
        logprobs = torch.zeros(data.targets.shape, device=data.device)
        logprobs.view(-1)[kept] = score(
            data.hidden.flatten(0, 1)[kept], data.weight, targets, support
        )
        return _backward(data, data.objective(logprobs), logprobs.detach())

    return step


def eager(data: Data) -> Step:
    return _per_token(data, data.logprobs)


def compiled(data: Data) -> Step:
    torch.compiler.reset()  # or a long sweep would reach the recompile limit and run eagerly
    return _per_token(data, torch.compile(data.logprobs, dynamic=False))


def _trl_divergence(data: Data) -> Step:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def score(hidden: Tensor, weight: Tensor, taught: Tensor, _: Tensor | None) -> Tensor:
        models, heads = (
            (hidden, weight, None, taught, data.teacher_weight, None),
            (1.0, data.case.softcap),
        )
        return -ChunkedDivergenceFunction.apply(*models, 0.5, 1.0, *heads, *heads, None)[0]

    return _per_token(data, score)


def trl(data: Data) -> Step:
    if data.case.loss == "distill":
        return _trl_divergence(data)
    from trl.kernels import ChunkedLogProbFunction

    def score(hidden: Tensor, weight: Tensor, targets: Tensor, support: Tensor | None) -> Tensor:
        options = (1.0, 32768, data.case.softcap, 1.0, (), support)  # the chunk of TRL's trainers
        return ChunkedLogProbFunction.apply(hidden, weight, None, targets, *options)[0]

    return _per_token(data, score)


def verl(data: Data) -> Step:
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    _refuse(data, "softcap", "support")
    _refuse_teacher(data)
    module = FusedLinearForPPO()
    return _per_token(data, lambda hidden, weight, targets, _: module(hidden, weight, targets)[0])


def liger_op(data: Data) -> Step:
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Function

    _refuse(data, "softcap", "support")
    _refuse_teacher(data)
    return _per_token(
        data, lambda hidden, weight, targets, _: -Function.apply(hidden, weight, targets)
    )


def _liger_flat(data: Data) -> Step:
    """Liger's Triton cross-entropy and JSD. On a CPU it has only its PyTorch JSD."""
    from liger_kernel import chunked_loss, transformers

    hidden, labels = data.hidden.flatten(0, 1), data.targets.where(data.mask, -100).flatten()
    on_cpu = data.device.type == "cpu"
    if data.case.loss == "sft":
        if on_cpu:
            raise UnsupportedError("needs a GPU")
        module = transformers.LigerFusedLinearCrossEntropyLoss(softcap=data.case.softcap)
        return lambda: _backward(data, module(data.weight, hidden, labels))
    _refuse(data, "softcap")
    jsd = (
        chunked_loss.LigerFusedLinearJSDLoss(0, 1) if on_cpu else transformers.LigerFusedLinearJSD()
    )
    teacher = (data.given.flatten(0, 1), data.teacher_weight)
    return lambda: _backward(data, jsd(hidden, data.weight, *teacher, labels))


def liger(data: Data) -> Step:
    from liger_kernel import chunked_loss

    _refuse(data, "support")
    if data.case.loss in ("sft", "distill"):
        return _liger_flat(data)
    if data.case.loss != "grpo":
        return _module(data, chunked_loss)
    _refuse(data, "softcap")
    grpo = chunked_loss.LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False)
    inputs = (data.hidden, data.weight, data.targets, data.mask.float(), data.advantages)
    return lambda: _backward(data, grpo(*inputs)[0])


PROVIDERS: dict[str, Callable[[Data], Step]] = {
    "bare": bare,
    "rlkern": fused,
    "eager": eager,
    "torch.compile": compiled,
    "trl": trl,
    "liger": liger,
    "liger-op": liger_op,
    "verl": verl,
}
BACKEND_PROVIDERS: dict[str, Callable[[Data], Step]] = {
    f"rlkern:{name}": partial(fused, backend=name)
    for name in ("torch", "cpu", "triton", "triton-product", "cuda")
}
