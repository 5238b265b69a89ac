"""`rlkern.patch`: rlkern's head, packed forward pass and sampler inside a TRL trainer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object

from rlkern import tuner
from rlkern.integrations.trl import distillation, packing, references
from rlkern.integrations.trl.grouping import Grouper
from rlkern.integrations.trl.handle import Patch
from rlkern.integrations.trl.sampling import SAMPLER, TurnSampler
from rlkern.integrations.trl.scoring import Scorer
from rlkern.integrations.trl.seams import DISTILLATION, ONLINE, SUMMARIES, moved, trl_class
from rlkern.integrations.trl.shaping import shaped_rewards
from rlkern.kernels.tensors import autocast_dtype
from rlkern.models.forward import PackedModel
from rlkern.models.lm_head import plain_linears
from rlkern.models.scores import head_transform
from rlkern.options import InputError

HEAD, PACKING, COMPILED = "fused head", "packing", "compiled layers"


class _Speedups:
    """Turns each speed-up on or off: when the trainer is patched, and again as each run starts.

    By then accelerate has wrapped or sharded the model, and Liger has patched it.
    """

    def __init__(
        self,
        trainer: Any,
        kind: type,
        handle: Patch,
        scorers: list[Scorer],
        *,
        pack: bool,
        sample: bool,
        compile: bool | None,
        tune: bool,
    ) -> None:
        self.trainer, self.handle, self.scorers = trainer, handle, scorers
        self.pack, self.compile, self.tune = pack, compile, tune
        distils = kind.__name__ == DISTILLATION
        self.unpackable = distillation.install(trainer, handle, scorers) if distils else None
        self.online, self._printed, self._stale = kind.__name__ in ONLINE, "", True
        self.grouper = Grouper(trainer, kind, handle) if self.online and pack else None
        self.sampler = None
        self.online |= distils
        if self.online and sample:
            self.sampler = TurnSampler(trainer, kind, handle, self._report)
        handle.wrap(trainer, "train", self._train)
        handle.wrap(trainer, "get_batch_samples", self._start_step)
        handle.wrap(trainer, "prediction_step", self._prediction_step)
        self._decide(running=False)

    def _train(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._stale = True
        return stock(*args, **kwargs)

    def _start_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, items = stock(*args, **kwargs)
        if self._stale or not self._trains:
            self._decide(running=True, batches=batches)
        if self.grouper:
            self.grouper.start_step(len(batches))
        return batches, items

    def _prediction_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._stale:
            self._decide(running=True)
        return stock(*args, **kwargs)

    def _decide(self, *, running: bool, batches: Sequence[Any] | None = None) -> None:
        """`batches` are those of the first step, if a training run is starting."""
        trainer, policy = self.trainer, self.scorers[0]
        off: dict[str, str | None] = {HEAD: None}
        unfit, device = packing.unfit_setup(trainer), trainer.accelerator.device
        forms: list[PackedModel | str] = [unfit or ""]
        with trainer.accelerator.autocast():
            if not unfit and (running or not trainer.is_fsdp_enabled):
                if not policy.fuses(policy.model, policy.root, device):
                    off[HEAD] = "the model's head is more than a linear layer"
                elif running:
                    self._tune(device)
                if self.pack or self.sampler:
                    forms = [packing.probe(x, device, trained=x is policy) for x in self.scorers]
            # The policy and its reference go the same way, and so do all ranks.
            reasons = [form for form in forms if isinstance(form, str)]
            reasons += [self.unpackable] if self.unpackable else []
            if getattr(trainer, "padding_free", False):
                reasons.append("padding_free batches are packed already")
            reasons = gather_object(reasons) if running else reasons
            off[PACKING] = next(filter(None, reasons), None) if self.pack else "pack=False"
            for scorer in self.scorers:
                scorer.packed = None
            if self.pack and not reasons:
                for scorer, form in zip(self.scorers, forms, strict=True):
                    scorer.packed = form  # type: ignore[assignment]
                if batches is not None:
                    off |= self._compile(batches)
        if self.grouper:
            off |= {name: off[PACKING] or why for name, why in self.grouper.reasons().items()}
        if self.sampler:
            self.sampler.packed = forms[0]
            found = self.sampler.ready()
            off[SAMPLER] = found if isinstance(found, str) else None
        elif self.online:
            off[SAMPLER] = "sample=False"
        self.handle.off, self._stale, self._trains = off, not running, batches is not None
        self._report()

    def _tune(self, device: torch.device) -> None:
        policy = self.scorers[0]
        # Summaries need logits, which rules out the fused matmul.
        if policy.backend != "auto" or policy.summaries:
            return
        ids = torch.ones(1, 2, dtype=torch.long, device=device)
        probe = partial(policy.root, input_ids=ids, use_cache=False)
        if transform := head_transform(policy.model, probe, policy.float32):
            linear = plain_linears(policy.model.get_output_embeddings(), cast_only=True)[0]
            dtype = torch.float32 if policy.float32 else autocast_dtype(linear.weight)
            tuner.start(device, tuner.shape_of(linear, dtype, transform[1]), enabled=self.tune)

    def _compile(self, batches: Sequence[Any]) -> dict[str, str | None]:
        trainer, (policy, *others) = self.trainer, [x.packed for x in self.scorers]
        wanted = packing.worth_compiling(trainer, batches) if self.compile is None else self.compile
        if not (wanted and policy):
            return {}
        if trainer.is_fsdp_enabled:
            return {COMPILED: "they have not been checked under accelerate's FSDP"}
        trainer.model.train()
        reason = packing.compile_layers(policy, trainer.accelerator.device)
        for reference in others:
            if reference and reference.plan == policy.plan:
                reference.use(policy.compiler)
        return {COMPILED: reason}

    def _report(self) -> None:
        if (line := str(self.handle)) != self._printed:
            self._printed = line
            self.trainer.accelerator.print(line)


def patch(
    trainer: Any,
    *,
    pack: bool = True,
    sample: bool = True,
    compile: bool | None = None,
    tune: bool = True,
    t2t: bool | Mapping[str, Any] = False,
    memory_budget: int | None = None,
    backend: str = "auto",
) -> Patch:
    """Speeds up a TRL GRPO, RLOO, DPO, KTO, SFT or distillation trainer, and keeps its results.

    With `pack`, the models run no padding and a shared prompt once. Their layers are compiled if
    the run is long enough to repay it, unless `compile` says which. With `sample`, rlkern's engine
    draws what `generate` would, from the same distribution. Whatever cannot be shown to give the
    same result stays off, and the one line that is printed says why. With `tune`, a GPU's head
    kernels are chosen as the run starts, which takes under a minute once for each machine and head.

    With `t2t`, a GRPOTrainer's first reward, which must be 0, 1 or None, gets T2T's length
    shaping. A mapping sets `alpha`, `min_length` or `reward` (another reward's index or name).
    """
    kind = trl_class(trainer)
    if "_rlkern_patch" in vars(trainer):
        raise InputError("trainer is already patched; call .undo() on the first patch")
    if t2t is not False and kind.__name__ != "GRPOTrainer":
        raise InputError(f"t2t needs a GRPOTrainer, not a {kind.__name__}")
    if t2t is not False and not {"_generate", "_calculate_rewards"} <= set(dir(trainer)):
        raise moved("GRPOTrainer has no _generate or no _calculate_rewards")
    if compile and not pack:
        raise InputError("compile=True needs pack=True")
    options = {
        "temperature": trainer.temperature if kind.__name__ in ONLINE else 1.0,
        "float32": getattr(trainer.args, "cast_lm_head_to_fp32", False),
        "memory_budget": memory_budget,
        "backend": backend,
        "alone": trainer.accelerator.num_processes == 1,
    }
    summaries: tuple[str, ...] = SUMMARIES[kind.__name__]
    summaries += ("log_sum_sq_probs",) * getattr(trainer, "use_weighting", False)
    scorers = [Scorer(trainer.model, summaries or None, entropy=True, **options)]
    if kind.__name__ == DISTILLATION:
        scorers = distillation.backbones(trainer, **options)
    if (reference := getattr(trainer, "ref_model", None)) is not None:
        scorers.append(Scorer(reference, () if summaries else None, entropy=False, **options))
    handle = Patch()
    settle_references = references.watch(trainer, handle)
    try:
        if t2t is not False:
            for name, method in shaped_rewards(trainer, **({} if t2t is True else t2t)).items():
                handle.replace(trainer, name, method)
        for scorer in scorers:
            scorer.install(handle)
        _Speedups(
            trainer, kind, handle, scorers, pack=pack, sample=sample, compile=compile, tune=tune
        )
        settle_references()
    except BaseException:
        handle.undo()
        raise
    handle.replace(trainer, "_rlkern_patch", handle)
    return handle
