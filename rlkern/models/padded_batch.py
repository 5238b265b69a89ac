"""Runs a user's model on a padded batch: packed if that gives the same results, else as it is."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from rlkern.head.checks import IGNORE_INDEX
from rlkern.models.forward import PackedModel, Plan
from rlkern.models.packing import take
from rlkern.models.padding import on_device
from rlkern.models.probing import probe_packing
from rlkern.models.rope import rope_by_row, rope_limit
from rlkern.models.scores import Scores, head_transform

# Each model's plan or the reason why it has none, with the device and modules that it holds for.
_PLANS: WeakKeyDictionary[nn.Module, tuple[Any, Plan | str]] = WeakKeyDictionary()


class BatchPass(NamedTuple):
    """A forward pass over a batch [B, L], and where it puts the state that predicts each token.

    The indices are [B, L - 1], for tokens 1 to L - 1, and mean nothing where no token is scored.
    """

    run: Callable[[], Any]
    lines: Tensor
    places: Tensor  # counted from the end, because prompt tuning puts positions of its own first
    shared: bool  # whether one state may predict several tokens

    def _rows(self, states: Tensor) -> Tensor:
        return ((self.lines + 1) * states.shape[1] + self.places).to(states.device)

    def pick(self, states: Tensor) -> Tensor:
        """The states of the pass, [lines, places, ...], as [B, L - 1, ...]."""
        return take(states.flatten(0, 1), self._rows(states))

    def score(self, scorer: Callable[..., Scores], states: Tensor, targets: Tensor) -> Scores:
        """`scorer(states, targets)` for `targets`, [B, L - 1], and 0 where they are ignored."""
        targets = targets.to(states.device)
        if self.shared:
            return scorer(self.pick(states), targets)
        # The states may be whole logits, so the targets go to them and nothing is copied.
        count, scored = states.shape[0] * states.shape[1], targets != IGNORE_INDEX
        rows = self._rows(states)
        moved = targets.new_full((count + 1,), IGNORE_INDEX).put(rows.where(scored, count), targets)
        scores = scorer(states, moved[:count].view(states.shape[:2]))
        return tuple(s if s is None else s.flatten()[rows].where(scored, 0) for s in scores)


def _plan(model: Any, device: torch.device, root: Any) -> Plan | str:
    # Liger sets a `forward` on modules that keep their class.
    holds_for = device, [(type(module), "forward" in vars(module)) for module in model.modules()]
    if model not in _PLANS or _PLANS[model][0] != holds_for:
        found = probe_packing(model, device, root)
        _PLANS[model] = holds_for, found if isinstance(found, str) else found.plan
    return _PLANS[model][1]


def packed_form(model: Any, device: torch.device, root: Any = None) -> PackedModel | str:
    """The model packed, or why it cannot be as it now stands. It is probed once, on every rank.

    `root` runs it, if it cannot be called as it is: PEFT's wrapper under FSDP, or a function.
    """
    if torch.compiler.is_compiling() or any(
        module._compiled_call_impl or "_orig_mod" in module._modules for module in model.modules()
    ):
        return "it is compiled for the shapes of its batches"
    outermost = root if isinstance(root, nn.Module) else model
    for adapter in getattr(outermost, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            return "its adapter works on whole rows"
    if isinstance(plan := _plan(model, device, root), str):
        return plan
    packed, embeddings = PackedModel(model, plan), model.get_input_embeddings()
    if plan.drops_out and any(module.training for module in packed.modules):
        return "it trains with attention dropout"
    if embeddings.training and hasattr(embeddings, "neftune_noise_alpha"):
        return "it trains with NEFTune, whose noise depends on the width of the batch"
    return packed


def batch_pass(
    call: Any,
    model: Any,
    ids: Tensor,
    real: Tensor | None,
    scored: Tensor,
    pack: bool,
    inputs: dict[str, Any],
) -> BatchPass:
    """`call` is `model` or its wrapper, and `inputs` go to it.

    `real`, [B, L], is false on padding. `scored`, [B, L - 1], marks the tokens to predict, each of
    which is real and follows a real one.
    """
    packed = packed_form(model, ids.device) if pack and len(ids) else ""
    if isinstance(packed, PackedModel):
        probe = partial(model, input_ids=ids.new_ones(1, 2), use_cache=False)
        fused = head_transform(model, probe) is not None
        given = {name for name, value in inputs.items() if value is not None and value is not False}
        if given <= {"output_router_logits", "return_dict"}:
            return packed_pass(partial(call, **inputs), packed, ids, real, scored, fused)
    return _padded(call, model, ids, real, inputs)


def packed_pass(
    call: Any, packed: PackedModel, ids: Tensor, real: Tensor | None, scored: Tensor, fused: bool
) -> BatchPass:
    """`call` is a `partial` of the model. Prefixes are shared only if its head is `fused`."""
    # A mixture's auxiliary loss is a mean over all real tokens, so then each must run.
    default = getattr(packed.model.config.get_text_config(), "output_router_logits", False)
    asked = call.keywords.get("output_router_logits")
    balances = default if asked is None else asked
    given = (ids, torch.ones_like(ids) if real is None else real, nn.functional.pad(scored, (1, 0)))
    tokens, kept, wanted = torch.stack([x.long() for x in given]).cpu().numpy()  # the one sync
    sequences, lengths, contexts = [], [], []
    for row, keep, want in zip(tokens, kept.astype(bool), wanted, strict=True):
        contexts.append(np.flatnonzero(want[keep]) - 1)
        end = keep.sum() if balances else contexts[-1].max(initial=-1) + 1
        sequences.append(tuple(row[keep][:end].tolist()))
        lengths.append(int(keep.sum()))
    if not any(sequences):  # the ranks of DDP and FSDP must all make a pass
        sequences[0] = (0,)
    share = fused and not balances
    arguments, paths = packed.pack(sequences, lengths, ids.device, share)
    rows = np.zeros(tokens.shape, np.int64)
    rows[wanted.astype(bool)] = np.concatenate([p[c] for p, c in zip(paths, contexts, strict=True)])
    places = on_device(rows[:, 1:] - len(arguments[0]), ids.device)
    return BatchPass(partial(packed.run, call, *arguments), 0 * places, places, share)


def _padded(
    call: Any, model: Any, ids: Tensor, real: Tensor | None, inputs: dict[str, Any]
) -> BatchPass:
    count, length = ids.shape
    lines = torch.arange(count, device=ids.device)[:, None]
    places = torch.arange(length - 1, device=ids.device).expand(count, -1)
    lengths = torch.full_like(lines, length) if real is None else real.sum(1, keepdim=True)
    if isinstance(positions := inputs.get("position_ids"), Tensor) and positions.dim() == 2:
        lengths = positions.amax(1, keepdim=True) + 1
    if real is not None:
        if not any(isinstance(value, Tensor) for value in inputs.values()):
            # Padding on the right changes nothing in any causal model. On the left it can.
            order = real.int().argsort(dim=1, stable=True, descending=True)
            places = (real.cumsum(1)[:, 1:] - 2).clamp(min=0)
            ids, real = ids.gather(1, order), real.gather(1, order)
        inputs = inputs | {"attention_mask": real.long()}
    limit = rope_limit(model)

    def run() -> Any:
        with rope_by_row(model, lengths > limit if limit else None):
            return call(input_ids=ids, use_cache=False, **inputs)

    return BatchPass(run, lines, places - length, False)
