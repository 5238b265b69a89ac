"""Answers the fused-head call that TRL's trainers make on a model, packed where it can be."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from rlkern.head import schedule
from rlkern.head.arguments import prepare
from rlkern.head.checks import IGNORE_INDEX
from rlkern.integrations.trl.handle import Patch
from rlkern.integrations.trl.seams import causal_lm, moved, trl_utils
from rlkern.kernels.head.contract import Transform
from rlkern.kernels.head.summaries import summary
from rlkern.models.forward import PackedModel
from rlkern.models.padded_batch import BatchPass, packed_pass
from rlkern.models.scores import Scores, head_transform, score_forward
from rlkern.ops import token_logprobs
from rlkern.options import InputError

DEAD_ROWS = "rlkern_dead_rows"  # a keyword of the call: the rows whose gradient is known to be 0
# TRL's keywords for context parallelism and for other trainers; such a call goes to TRL's head.
_OTHER_KEYWORDS = ("shift_labels", "score_ids", "num_items_in_batch", "router_aux_loss_coef")
_PACKED_KEYWORDS = {"input_ids", "attention_mask", "output_router_logits", "return_dict"}
_TRL_TILE_BYTES = 1 << 28  # 4,096 tokens by 32,768 logits in 16 bits, which TRL's head holds
_SAVED_STATES = 16  # a layer saves at least this many hidden sizes a token, unless checkpointed

Fields = dict[str, Tensor]  # of TRL's output, each [B, L - 1]


def _aux_loss(model: Any, output: Any, inputs: dict[str, Any]) -> Tensor | None:
    """Some mixtures return router logits and no loss. TRL gives those Mixtral's."""
    if (found := getattr(output, "aux_loss", None)) is not None:
        return torch.as_tensor(found)
    config = model.config.get_text_config()
    if not inputs.get("output_router_logits", getattr(config, "output_router_logits", False)):
        return None
    if not (logits := getattr(output, "router_logits", None)):
        return torch.zeros(())
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    sizes = logits[0].shape[-1], config.num_experts_per_tok
    return torch.as_tensor(load_balancing_loss_func(logits, *sizes, inputs.get("attention_mask")))


def _is_checkpointed(module: torch.nn.Module) -> bool:
    """By transformers, or by accelerate's wrapper under FSDP."""
    wrapped = "_checkpoint_wrapped_module" in module._modules
    return wrapped or vars(module).get("gradient_checkpointing", False)


def _as_given(run: Callable[[], Any], labels: Tensor) -> BatchPass:
    count, length = labels.shape
    lines = torch.arange(count, device=labels.device)[:, None]
    places = torch.arange(-length, -1, device=labels.device).expand(count, -1)
    return BatchPass(run, lines, places, False)


@dataclass
class Scorer:
    """Stands in for TRL's fused head on one model, the policy or the reference.

    While `packed` is set, a batch of plain text runs packed. Any other runs as TRL gave it.
    """

    root: Any  # the model as the trainer holds it, with PEFT's wrapper
    summaries: tuple[str, ...] | None
    entropy: bool
    float32: bool
    temperature: float
    memory_budget: int | None
    backend: str
    alone: bool  # whether there is one rank, so that no other waits for a backward pass
    packed: PackedModel | None = None

    def install(self, handle: Patch) -> None:
        model = self.model = causal_lm(self.root)
        if "forward" not in vars(model):
            raise moved(f"{type(model).__name__} was given no fused LM head")
        stock = model.forward

        @wraps(type(model).forward)  # `generate` checks its keywords against the signature
        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            # TRL's forward is bound to the original's weights, so a deep copy must not use it.
            original = module is model
            plain = stock if original else MethodType(type(module).forward, module)
            theirs = any(kwargs.get(name) is not None for name in _OTHER_KEYWORDS)
            if not kwargs.get("fused_lm_head") or (original and (theirs or not handle.active)):
                return plain(*args, **kwargs)
            if theirs:
                raise InputError(
                    f"a copy of a patched model takes none of {', '.join(_OTHER_KEYWORDS)}"
                )
            del kwargs["fused_lm_head"]
            kwargs.pop("use_cache", None)
            return self._output(module, plain, args, kwargs)

        handle.replace(model, "forward", MethodType(forward, model))

    def fuses(self, model: Any, call: Any, device: torch.device) -> bool:
        """Whether the head can be fused. The first call finds out, on two tokens."""
        ids = torch.ones(1, 2, dtype=torch.long, device=device)
        probe = partial(call, input_ids=ids, use_cache=False)
        return head_transform(model, probe, self.float32) is not None

    def _output(self, model: Any, plain: Any, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        labels, support = inputs.pop("labels"), inputs.pop("support_ids", None)
        dead, targets = inputs.pop(DEAD_ROWS, []), labels[:, 1:]
        support = None if support is None else support[:, 1:]
        fused = self.fuses(model, plain, labels.device)
        packed = self.packed
        if packed and model is self.model and not args and self._packs(inputs, targets):
            found, aux_loss = self._run_packed(plain, inputs, targets, support, dead, fused)
        else:
            batch = _as_given(partial(plain, *args, use_cache=False, **inputs), labels)
            found, output = self._score(model, batch, targets, support, labels.numel())
            aux_loss = _aux_loss(model, output, inputs)
        if "is_top1" in found:
            found["is_top1"] = found["is_top1"].bool()
        scored = targets.to(found["log_probs"].device) != IGNORE_INDEX
        loss = -found["log_probs"].sum() / scored.sum().clamp(min=1)
        if aux_loss is not None:
            aux_loss, config = aux_loss.to(loss), model.config.get_text_config()
            loss = loss + getattr(config, "router_aux_loss_coef", 0) * aux_loss
        return trl_utils().FusedCausalLMOutput(
            loss=loss, label_mask=scored, aux_loss=aux_loss, **found
        )

    def _packs(self, inputs: dict[str, Any], targets: Tensor) -> bool:
        """Whether the batch is only text, with padding at the ends, and packing it can gain."""
        given = {name for name, value in inputs.items() if value is not None and value is not False}
        if not {"input_ids", "attention_mask"} <= given <= _PACKED_KEYWORDS:
            return False
        real = inputs["attention_mask"].bool()
        if not real.shape == inputs["input_ids"].shape == (len(targets), targets.shape[1] + 1):
            return False
        follows = real[:, 1:] & real[:, :-1]
        unbroken = (real.sum(1) - follows.sum(1) <= 1).all()
        fits = unbroken & (follows | (targets == IGNORE_INDEX)).all()
        if len(real) == 1 and not (self.packed and self.packed.compiled):
            fits &= ~real.all() | (targets == IGNORE_INDEX).all()
        return bool(fits)

    def _run_packed(
        self,
        plain: Any,
        inputs: dict[str, Any],
        targets: Tensor,
        support: Tensor | None,
        dead: list[int],
        fused: bool,
    ) -> tuple[Fields, Tensor | None]:
        """Dead rows get a pass of their own that keeps nothing, since TRL still logs them."""
        ids, real = inputs.pop("input_ids"), inputs.pop("attention_mask").bool()
        call = partial(plain, **{name: x for name, x in inputs.items() if x is not None})

        def score(chosen: Tensor) -> tuple[Fields, Any]:
            assert self.packed
            batch = packed_pass(call, self.packed, ids, real, chosen != IGNORE_INDEX, fused)
            return self._score(self.model, batch, chosen, support, ids.numel())

        if not dead:
            found, output = score(targets)
            return found, _aux_loss(self.model, output, inputs)
        is_dead = torch.zeros_like(real[:, :1])
        is_dead[dead] = True
        with torch.no_grad():
            logged, _ = score(targets.where(is_dead, IGNORE_INDEX))
        if len(dead) == len(ids) and self.alone and self._has_gradients():
            logged["log_probs"].requires_grad_()
            return logged, None
        # With no live row this runs one token: an optimiser treats a gradient of 0 and None apart.
        live, _ = score(targets.where(~is_dead, IGNORE_INDEX))
        return {name: live[name] + logged[name] for name in live}, None

    def _has_gradients(self) -> bool:
        return all(p.grad is not None for p in self.model.parameters() if p.requires_grad)

    def _allowance(self, model: Any, saved_tokens: int) -> int:
        """The bytes of logits that stock TRL's peak has room for."""
        if not torch.is_grad_enabled():  # DPO's reference runs while the policy holds its logits
            return _TRL_TILE_BYTES // 2
        config = model.config.get_text_config()
        states = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
        if saved_tokens > 0 and not any(map(_is_checkpointed, model.modules())):
            states *= _SAVED_STATES
        return _TRL_TILE_BYTES + 2 * states * max(0, saved_tokens)

    def _score(
        self, model: Any, batch: BatchPass, targets: Tensor, support: Tensor | None, given: int
    ) -> tuple[Fields, Any]:
        """Runs `batch`, which stands for `given` tokens of TRL's. Returns its output too."""
        options: dict[str, Any] = {"temperature": self.temperature, "backend": self.backend}
        names = ("logprobs", *["entropy"] * self.entropy, *(self.summaries or ()))

        def placed(states: Tensor) -> Tensor | None:
            return None if support is None else support.to(states.device)

        def from_hidden(hidden: Tensor, weight: Tensor, **head: Any) -> Scores:
            allowance = self._allowance(model, given - hidden.shape[0] * hidden.shape[1])
            head |= {"memory_budget": self.memory_budget, **options}

            def scorer(states: Tensor, wanted: Tensor) -> Scores:
                states = states.float() if self.float32 else states
                inputs, args = prepare(states, weight, wanted, None, **head)
                args = args._replace(
                    entropy_grad=self.entropy,
                    summaries=self.summaries,
                    memory_budget=self.memory_budget or min(args.memory_budget, allowance),
                )
                outputs = schedule.scores(inputs, args, placed(states))
                return tuple(outputs[name] for name in names)

            in_fp32 = torch.autocast(hidden.device.type, enabled=False)
            with in_fp32 if self.float32 else nullcontext():
                return batch.score(scorer, hidden, targets)

        def logits_scorer(logits: Tensor, wanted: Tensor) -> Scores:
            scores = token_logprobs(
                logits, wanted, entropy=self.entropy, support=placed(logits), **options
            )
            rows = logits.detach().flatten(0, 1), wanted.flatten()
            transform = Transform.of(1, None, self.temperature)
            extra = [
                summary(name, *rows, transform).view(wanted.shape).where(wanted >= 0, 0)
                for name in self.summaries or ()
            ]
            return *scores[: 1 + self.entropy], *extra

        if support is not None:  # the states must then come to the targets, as it does
            batch = batch._replace(shared=True)
        scores, output = score_forward(
            model,
            batch.run,
            from_hidden,
            lambda logits: batch.score(logits_scorer, logits, targets),
            cast_only=self.float32,
        )
        pairs = zip(("log_probs", *names[1:]), scores, strict=True)
        return {name: value for name, value in pairs if value is not None}, output
