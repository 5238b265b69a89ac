"""Samples with rlkern's engine where a TRL trainer would call `generate`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin

from rlkern.integrations.trl.handle import Patch
from rlkern.integrations.trl.replica import TrainerSource, structure
from rlkern.integrations.trl.seams import causal_lm, not_stock
from rlkern.models.forward import PackedModel
from rlkern.options import InputError
from rlkern.rollout.local import Engine
from rlkern.rollout.sampler import Request, Sampling

SAMPLER = "sampler"
_HONOURED = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("max_new_tokens", "eos_token_id", "suppress_tokens"),
}
# These do not change what is drawn. `max_new_tokens` overrides `max_length`.
_HARMLESS = {
    *("pad_token_id", "bos_token_id", "max_length", "use_cache", "disable_compile"),
    *("compile_config", "transformers_version", "_from_model_config", "_commit_hash"),
    "_original_object_hash",
}
_EXACT_CACHES = ("dynamic", "static", "hybrid")
_SPARE_SLOTS = 64  # the engine seats a row only if each can then grow by this much


class Generation(NamedTuple):
    sampling: Sampling
    max_tokens: int
    suppressed: tuple[int, ...]


def generation_of(trainer: Any) -> Generation | str:
    """What `generate` would do, the model's own defaults included; or a setting that rlkern lacks.

    Any setting that is not known here counts as lacking, unless it has transformers' default.
    """
    model = causal_lm(trainer.model)
    if getattr(model.generate, "__func__", None) is not GenerationMixin.generate:
        return "the model has its own generate"
    config, _ = model._prepare_generation_config(trainer.generation_config)
    defaults = config._get_default_generation_params()
    for name, value in vars(config).items():
        unset = value is None or value is False or (name in defaults and value == defaults[name])
        if unset or name in _HONOURED | _HARMLESS:
            continue
        if not (name == "cache_implementation" and value in _EXACT_CACHES):
            return f"it has no {name}={value!r}"
    ends = config.eos_token_id
    if set(ends if isinstance(ends, list | tuple) else [ends]) != set(trainer.eos_token_ids):
        return "generate would stop at other tokens than those that TRL cuts at"
    if not config.max_new_tokens:
        return "max_completion_length is not set"
    sampling = Sampling(0.0)
    if config.do_sample:
        try:
            top_k, min_p = config.top_k or 0, config.min_p or 0.0
            sampling = Sampling(config.temperature, config.top_p, top_k=top_k, min_p=min_p)
        except InputError as error:
            return str(error)
    vocabulary = range(model.config.get_text_config().vocab_size)
    suppressed = tuple(token for token in config.suppress_tokens or () if token in vocabulary)
    return Generation(sampling, config.max_new_tokens, suppressed)


class TurnSampler:
    """Replaces `_generate_single_turn`. A turn that the engine cannot serve goes to TRL's.

    The turns of a tool loop make one round, so each finds the one before it in the cache.
    """

    def __init__(self, trainer: Any, kind: type, handle: Patch, report: Callable[[], None]) -> None:
        self.trainer, self.handle, self.report = trainer, handle, report
        self.packed: PackedModel | str = "it has not been probed"
        self._foreign = not_stock(trainer, kind, "_generate_single_turn")
        self._with_logprobs = kind.__name__ == "GRPOTrainer"
        self._engine: Engine | str = ""
        self._built_for: Any = None
        self._longest = 0  # of the sequences so far
        self._round, self._loaded, self._in_tool_loop = ExitStack(), False, False
        handle.wrap(trainer, "_generate", self._generate)
        handle.wrap(trainer, "_generate_single_turn", self._turn)

    def unfit_setup(self) -> str | None:
        trainer = self.trainer
        if trainer.use_vllm:
            return "use_vllm is set"
        if getattr(trainer, "use_transformers_continuous_batching", False):
            return "use_transformers_continuous_batching is set"
        if trainer.is_fsdp_enabled:
            return "under FSDP each rank would need a whole copy of the weights"
        if len({weight.device for weight in trainer.model.parameters()}) > 1:
            return "the model is offloaded or spread over devices"
        return self._foreign

    def ready(self) -> tuple[Engine, Generation] | str:
        """The engine for the model and the settings as they are now, or why there is none."""
        if reason := self.unfit_setup():
            return reason
        if isinstance(packed := self.packed, str):
            return packed
        if isinstance(generation := generation_of(self.trainer), str):
            return generation
        needs = structure(packed.model), packed.compiler, generation.suppressed
        if needs != self._built_for:
            self._end_round()
            try:
                self._engine = Engine(TrainerSource(self.trainer, packed, generation.suppressed))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a model's hooks and its quantiser raise all kinds
                self._engine = f"{type(error).__name__}: {error}".splitlines()[0]
            self._built_for = needs
        return self._engine if isinstance(self._engine, str) else (self._engine, generation)

    def _end_round(self) -> None:
        self._loaded = False
        self._round.close()

    def _generate(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        tools, rollout = (getattr(trainer, name, None) for name in ("tools", "rollout_func"))
        self._in_tool_loop = bool(tools) and not rollout
        try:
            return stock(*args, **kwargs)
        finally:
            self._in_tool_loop = False
            self._end_round()

    def _turn(
        self, stock: Callable[..., Any], prompt_ids: Any, images: Any, *args: Any, **kwargs: Any
    ) -> Any:
        found = self.ready()
        self.handle.off[SAMPLER] = found if isinstance(found, str) else None
        self.report()
        if isinstance(found, str) or images is not None or not all(map(len, prompt_ids)):
            self._end_round()
            return stock(prompt_ids, images, *args, **kwargs)
        engine, generation = found
        requests = [
            Request(tuple(map(int, prompt)), generation.max_tokens, seed)
            for prompt, seed in zip(prompt_ids, self._seeds(len(prompt_ids)), strict=True)
        ]
        try:
            if not self._loaded:
                engine.most_slots = self._slots(requests)
                self._round.enter_context(engine.loaded())
                self._loaded = True
            completions = [list(x.tokens) for x in engine.generate(requests, generation.sampling)]
        finally:
            if not self._in_tool_loop:
                self._end_round()
        ends = (len(a) + len(b) for a, b in zip(prompt_ids, completions, strict=True))
        self._longest = max([self._longest, *ends])
        return (completions, None, None) if self._with_logprobs else completions

    def _slots(self, requests: list[Request]) -> int:
        """What `generate` caches: every row at the length of the longest, as far as that is known.

        Left alone, the engine would take room for every row to reach its budget.
        """
        guesses = (len(request.prompt) + request.max_tokens // 4 for request in requests)
        return len(requests) * (max([self._longest, *guesses]) + _SPARE_SLOTS)

    def _seeds(self, count: int) -> list[int]:
        """From the generator that `generate` draws on, which a checkpoint restores."""
        accelerator = self.trainer.accelerator
        draws = torch.randint(1 << 62, (count,), device=accelerator.device).tolist()
        return [draw * accelerator.num_processes + accelerator.process_index for draw in draws]
