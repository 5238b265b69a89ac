"""Keeps a group's rows in one micro-batch, and marks the rows that have no gradient.

TRL shuffles an optimiser step's rows over its micro-batches, so few of them share a prompt. Moving
them back keeps the gradient if the loss is a sum over rows. It would not keep the logged metrics,
which are means of micro-batch means. So TRL's loss runs again on TRL's own micro-batches, with the
log-probs that are already known in place of the model, and those metrics are the ones logged.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlkern.integrations.trl.handle import Patch
from rlkern.integrations.trl.scoring import DEAD_ROWS
from rlkern.integrations.trl.seams import not_stock

GROUPS, DEAD = "whole groups", "skipping of dead rows"
Batch = dict[str, Any]
_SUMS_OVER_ROWS = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")
_LOSS = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")
_BATCHES = ("training_step", "_prepare_inputs", "_generate_and_score_completions")
_FEWEST_DEAD = 0.25  # the share of a micro-batch that repays a second forward pass


def _shared_terms(trainer: Any) -> str | None:
    """A term of the loss that is a mean over the micro-batch, whatever the advantages."""
    if trainer.aux_loss_enabled:
        return "the router's loss is a mean over each micro-batch"
    if getattr(trainer, "_entropy_bonus_enabled", False):
        return "the entropy bonus is a mean over each micro-batch"
    return None


def _why_not_moved(trainer: Any) -> str | None:
    if (loss_type := getattr(trainer, "loss_type", "grpo")) not in _SUMS_OVER_ROWS:
        return f"loss_type={loss_type!r} depends on the micro-batches"
    if getattr(trainer, "top_entropy_quantile", 1) < 1:
        return "top_entropy_quantile depends on the micro-batches"
    return _shared_terms(trainer)


def _joined(tensors: list[Tensor], fill: int = 0) -> Tensor:
    """The rows of all, with dimension 1 padded on the right."""
    if tensors[0].dim() > 1:
        width, rest = max(x.shape[1] for x in tensors), (0, 0) * (tensors[0].dim() - 2)
        tensors = [pad(x, (*rest, 0, width - x.shape[1]), value=fill) for x in tensors]
    return torch.cat(tensors)


def regrouped(batches: list[Batch]) -> tuple[list[Batch], Tensor]:
    """As many micro-batches, by prompt and with dead groups last; and the order of their rows."""
    sizes = [len(batch["advantages"]) for batch in batches]
    if "images" in batches[0]:
        return batches, torch.arange(sum(sizes))
    rows = {
        key: _joined([batch[key] for batch in batches], -1 if key == "sampling_mask" else 0)
        for key, value in batches[0].items()
        if value is not None and value.dim()
    }
    prompts, advantages = rows["prompt_ids"].tolist(), rows["advantages"].tolist()
    groups = defaultdict(list)
    for row, prompt in enumerate(prompts):
        groups[tuple(prompt)].append(row)
    ordered = sorted(groups.values(), key=lambda group: not any(advantages[row] for row in group))
    order = torch.tensor([row for group in ordered for row in group])
    parts = order.split(sizes)
    return [batches[0] | {key: x[part] for key, x in rows.items()} for part in parts], order


class Grouper:
    """Regroups a window: the micro-batches of one optimiser step that come from one generation.

    Every rank must have the same windows, because TRL's loss gathers its metrics.
    """

    def __init__(self, trainer: Any, kind: type, handle: Patch) -> None:
        self.trainer, self.handle = trainer, handle
        self._foreign_loss = not_stock(trainer, kind, *_LOSS)
        self._foreign_batches = not_stock(trainer, kind, *_BATCHES)
        self.start_step(0)
        handle.wrap(trainer, "_prepare_inputs", self._prepare_inputs)
        handle.wrap(trainer, "_compute_loss", self._compute_loss)

    def reasons(self) -> dict[str, str | None]:
        trainer = self.trainer
        dead = self._foreign_loss or _shared_terms(trainer)
        if hasattr(trainer, "loss_type") and trainer.beta:  # RLOO's KL is in its rewards
            dead = dead or "the KL term gives every row a gradient"
        if trainer.is_fsdp_enabled:
            dead = dead or "FSDP's ranks must all make the same passes"
        moved = self._foreign_loss or self._foreign_batches or _why_not_moved(trainer)
        return {GROUPS: moved, DEAD: dead}

    def start_step(self, micro_batches: int) -> None:
        self._left = micro_batches  # in this optimiser step
        self._theirs: list[Batch] = []  # the window as TRL cut it
        self._waiting: list[Batch] = []
        self._outputs: list[tuple[Tensor, Tensor]] = []

    def _prepare_inputs(self, stock: Callable[..., Batch], generation_batch: Any) -> Batch:
        trainer, inputs = self.trainer, stock(generation_batch)
        if not trainer.model.training:
            return inputs
        if not self._waiting and not self.handle.off[GROUPS] and len(inputs["advantages"]) > 1:
            first = trainer._step % trainer.args.steps_per_generation
            window = trainer._buffered_inputs[first : first + max(0, self._left)]
            if len(window) > 1:
                self._theirs, (waiting, self._order) = window, regrouped(window)
                self._waiting = list(waiting)
        self._left -= 1
        return self._waiting.pop(0) if self._waiting else inputs

    def _compute_loss(self, stock: Callable[..., Tensor], model: Any, inputs: Batch) -> Tensor:
        trainer = self.trainer
        if not (trainer.model.training and torch.is_grad_enabled()):
            return stock(model, inputs)
        if not self.handle.off[DEAD] and inputs["advantages"].dim() == 1:
            dead = (inputs["advantages"] == 0).nonzero().flatten().tolist()
            if len(dead) >= _FEWEST_DEAD * len(inputs["advantages"]):
                model = partial(model, **{DEAD_ROWS: dead})
        if not self._theirs:
            return stock(model, inputs)

        def recorded(**keywords: Any) -> Any:
            output, width = model(**keywords), inputs["completion_ids"].shape[1]
            scores = output.log_probs[:, -width:].detach(), output.entropy[:, -width:].detach()
            self._outputs.append(scores)
            return output

        logged, trainer._metrics = trainer._metrics, defaultdict(lambda: defaultdict(list))
        try:
            loss = stock(recorded, inputs)
        finally:
            trainer._metrics = logged
        if not self._waiting:
            self._log(stock)
        return loss

    @torch.no_grad()
    def _log(self, compute_loss: Callable[..., Tensor]) -> None:
        sizes, back = [len(batch["advantages"]) for batch in self._theirs], self._order.argsort()
        scores = (_joined(list(x))[back].split(sizes) for x in zip(*self._outputs, strict=True))
        for batch, logprobs, entropy in zip(self._theirs, *scores, strict=True):
            width = batch["completion_ids"].shape[1]
            known = SimpleNamespace(log_probs=logprobs[:, :width], entropy=entropy[:, :width])
            compute_loss(lambda known=known, **_: known, batch | {"images": None})
        self._theirs, self._outputs = [], []
