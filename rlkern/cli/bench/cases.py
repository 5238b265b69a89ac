"""One benchmark case: its inputs, its loss in plain PyTorch, and its float64 gradient."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

BETA = 0.1
LOSSES = ("grpo", "dpo", "sft", "distill", "kto", "orpo", "simpo", "cpo")
PAIRED = ("dpo", "orpo", "simpo", "cpo")
SIMPO_MARGIN = 0.5
_ROW_TOKENS = 256


@dataclass(frozen=True)
class Case:
    tokens: int
    hidden: int
    vocab: int
    loss: str = "grpo"
    dtype: str = "bfloat16"
    softcap: float | None = None
    frozen: bool = False
    masked: float = 0.0  # the share of each row that is prompt or padding
    zero_advantage: float = 0.0  # the share of rows
    support: int | None = None

    def __str__(self) -> str:
        notes = [self.loss, self.dtype, "frozen" if self.frozen else "trainable"]
        optional = ("softcap", "masked", "zero_advantage", "support")
        notes += [f"{name} {value:g}" for name in optional if (value := getattr(self, name))]
        return f"{self.tokens} x {self.hidden} x {self.vocab}, {', '.join(notes)}"


class Data:
    """Seeded inputs, shared by every provider. Logits have a standard deviation of 3."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        generator = torch.Generator(device).manual_seed(0)
        rows = 2 * max(2, case.tokens // (2 * _ROW_TOKENS))
        shape = (rows, max(1, case.tokens // rows))

        def normal(*size: int) -> Tensor:
            return torch.randn(size, generator=generator, device=device)

        def ids(*size: int) -> Tensor:
            return torch.randint(case.vocab, size, generator=generator, device=device)

        dtype = getattr(torch, case.dtype)
        self.hidden = normal(*shape, case.hidden).to(dtype).requires_grad_()
        self.weight = normal(case.vocab, case.hidden).mul_(3 / case.hidden**0.5).to(dtype)
        self.weight.requires_grad_(not case.frozen)
        self.targets, self.support = ids(*shape), None
        self.mask = (torch.arange(shape[1], device=device) >= int(case.masked * shape[1])).repeat(
            rows, 1
        )
        self.advantages = normal(rows)
        self.advantages[rows - min(rows - 1, int(case.zero_advantage * rows)) :] = 0
        if case.support:
            steps = torch.arange(case.support, device=device) * (case.vocab // case.support)
            self.support = (self.targets[..., None] + steps) % case.vocab
        self.given = self.targets  # what a token is scored against
        if case.loss == "distill":  # a teacher of the student's width, and near it
            self.given = (self.hidden.detach() + normal(*shape, case.hidden) / 2).to(dtype)
            self.teacher_weight = self.weight.detach().clone()
        self.leaves = [self.hidden] if case.frozen else [self.hidden, self.weight]

    def _logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        logits = hidden @ weight.T
        logits = logits if logits.dtype == torch.float64 else logits.float()
        return cap * torch.tanh(logits / cap) if (cap := self.case.softcap) else logits

    def logprobs(
        self, hidden: Tensor, weight: Tensor, given: Tensor, support: Tensor | None
    ) -> Tensor:
        """The plain way, through full logits. For distill it is minus each token's JSD."""
        logits = self._logits(hidden, weight)
        if self.case.loss == "distill":
            taught = self._logits(given.to(hidden.dtype), self.teacher_weight.to(hidden.dtype))
            both = logits.log_softmax(-1), taught.log_softmax(-1)
            mixture = torch.logaddexp(*both) - math.log(2)
            return sum((each.exp() * (mixture - each)).sum(-1) for each in both) / torch.tensor(2)
        if support is not None:
            return logits.gather(-1, support).log_softmax(-1)[..., 0]
        return logits.log_softmax(-1).gather(-1, given[..., None])[..., 0]

    def objective(self, logprobs: Tensor, rows: list[int] | slice = slice(None)) -> Tensor:
        """The share of `rows`. GRPO is on-policy; preferences are on mean log-probs alone."""
        mask, loss = self.mask[rows], self.case.loss
        if loss in ("sft", "distill"):
            return -(logprobs * mask).sum() / self.mask.sum()
        if loss == "grpo":
            terms = self.advantages[rows, None] * (logprobs - logprobs.detach()).exp() * mask
            return -terms.sum() / self.mask.sum()
        means = (logprobs * mask).sum(1) / mask.sum(1)
        if loss == "kto":
            return torch.sigmoid(-BETA * means * self.advantages[rows].sign()).sum() / len(
                self.mask
            )
        if loss == "orpo":
            chosen, rejected = (means - torch.log1p(-means.exp())).chunk(2)
            return -BETA * logsigmoid(chosen - rejected).sum() / (len(self.mask) // 2)
        chosen, rejected = means.chunk(2)
        logit = BETA * (chosen - rejected) - SIMPO_MARGIN * (loss == "simpo")
        return -logsigmoid(logit).sum() / (len(self.mask) // 2)

    def exact(self) -> tuple[Tensor, Tensor]:
        """The first row's log-probs and dLoss/dhidden, in float64."""
        rows = [0, len(self.mask) // 2] if self.case.loss in PAIRED else [0]
        hidden = self.hidden.detach()[rows].double().requires_grad_()
        support = None if self.support is None else self.support[rows]
        logprobs = self.logprobs(hidden, self.weight.detach().double(), self.given[rows], support)
        (grad,) = torch.autograd.grad(self.objective(logprobs, rows), hidden)
        return (logprobs.detach() * self.mask[rows])[0], grad[0]
