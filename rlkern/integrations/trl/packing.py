"""Decides whether a trainer's models run packed, and whether their layers are compiled."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from rlkern.integrations.trl.scoring import Scorer
from rlkern.kernels.tensors import autocast_dtype
from rlkern.models.compiling import Compiler, repays
from rlkern.models.forward import PackedModel
from rlkern.models.padded_batch import packed_form
from rlkern.models.probing import check_compiled, in_mode


def unfit_setup(trainer: Any) -> str | None:
    """A way of running that neither the packed pass nor the sampler serves."""
    args, state = trainer.args, trainer.accelerator.state
    if trainer.is_deepspeed_enabled:
        return "it runs under DeepSpeed"
    if trainer.is_fsdp_enabled and state.fsdp_plugin.fsdp_version != 2:
        return "it runs under FSDP1"
    layout = trainer.accelerator.parallelism_config
    if any(getattr(layout, f"{kind}_size", 1) > 1 for kind in ("tp", "cp", "sp", "ep")):
        return "a layer's work is split over ranks"
    if args.n_gpu > 1:
        return "it runs under nn.DataParallel"
    if args.torch_compile:
        return "torch_compile is set"
    return "NEFTune's noise depends on the padding" if args.neftune_noise_alpha else None


def _is_random(scorer: Scorer, device: torch.device) -> bool:
    """Whether a training pass draws random numbers, for dropout or for a router's jitter."""
    devices = [] if device.type == "cpu" else [device]

    def states() -> list[torch.Tensor]:
        on_device = (torch.get_device_module(d).get_rng_state(d) for d in devices)
        return [torch.get_rng_state(), *on_device]

    with torch.random.fork_rng(devices, device_type=device.type), in_mode(scorer.root, True):
        before = states()
        scorer.root(input_ids=torch.ones(1, 2, dtype=torch.long, device=device), use_cache=False)
        return not all(map(torch.equal, before, states()))


def probe(scorer: Scorer, device: torch.device, *, trained: bool) -> PackedModel | str:
    """The scorer's model in its packed form, or why it has none. Every rank calls this together."""
    if trained and _is_random(scorer, device):
        return "the model trains with dropout or other noise (see disable_dropout)"
    found = packed_form(scorer.model, device, scorer.root)
    whose = "model" if trained else "reference"
    return f"the {whose} fails its check: {found}" if isinstance(found, str) else found


def worth_compiling(trainer: Any, batches: Sequence[Any]) -> bool:
    """Judged from the whole run's length and one step's `batches`."""
    args = trainer.args
    if hasattr(args, "max_completion_length"):
        rows = args.per_device_train_batch_size * args.gradient_accumulation_steps
        tokens = rows * (args.max_completion_length or 0) // 2
    else:
        tokens = sum(batch["input_ids"].numel() for batch in batches if "input_ids" in batch) // 2
    return repays(trainer.model, trainer.accelerator.device, tokens * trainer.state.max_steps)


def compile_layers(packed: PackedModel, device: torch.device) -> str | None:
    """Compiles the model as it now trains, if that passes a check; or says why not."""
    compiler, ids = Compiler(), tuple(range(1, 9))
    weights = [weight for weight in packed.model.parameters() if weight.requires_grad]
    dtype = autocast_dtype(packed.model.get_input_embeddings().weight)
    try:
        check_compiled(packed, lambda run: run(), device, dtype, compiler)
        # Checkpointing must recompute a compiled layer as it first ran.
        run = partial(packed.hidden, *packed.pack([ids], [len(ids)], device)[0])
        if packed.compiled and (hidden := run()).requires_grad:
            with torch.autocast(device.type, enabled=False):
                torch.autograd.grad(hidden.sum(), weights, allow_unused=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        compiler.failure = f"{type(error).__name__}: {error}".splitlines()[0]
    if packed.compiled:
        return None
    packed.use(None)
    return compiler.failure or "none of its layers has just attention to mix tokens"
