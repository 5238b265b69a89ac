"""A TRL trainer's policy as a `Source` for the sampling engine."""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlkern.kernels.tensors import autocast_dtype
from rlkern.models.forward import PackedModel
from rlkern.models.layers import fuse_norms
from rlkern.models.lm_head import Head, find_head, output_logits, unsupported
from rlkern.models.lora import fuse_adapters
from rlkern.models.network import Network
from rlkern.models.probing import in_mode, probe_sequences, same_logits

_ADAPTER_STATE = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")


@dataclass(frozen=True)
class _SuppressingHead(Head):
    """TRL keeps a multimodal model from sampling its image token."""

    suppressed: Tensor | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.suppressed is not None
        return super().logits(hidden).index_fill(-1, self.suppressed, -torch.inf)


def _is_quantised(weight: Tensor | None) -> bool:
    return weight is not None and type(weight) is not nn.Parameter


def structure(model: Any) -> list[Any]:
    """All that a replica copies and that a run may change. It follows the weights by itself."""
    found: list[Any] = [id(buffer) for buffer in model.buffers()]
    found += [(p.dtype, p.device, _is_quantised(p) and id(p)) for p in model.parameters()]
    for module in list(model.modules())[1:]:
        settings = vars(module)
        adapters = [repr(settings[name]) for name in _ADAPTER_STATE if name in settings]
        found.append((type(module), "forward" in settings, *adapters))
    return found


def _copy(model: Any) -> Any:
    """New modules around the same tensors. Quantised weights become plain attributes, which
    the engine does not rebind."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if _is_quantised(weight):
                kept = [x for x in vars(module).values() if not isinstance(x, dict | set)]
                shared |= {id(x): x for x in (weight, *kept)}
            else:
                shared.setdefault(id(weight), nn.Parameter(weight.detach(), False))
    replica = copy.deepcopy(model, shared).eval()
    for module in replica.modules():
        for name, weight in list(module._parameters.items()):
            if _is_quantised(weight):
                vars(module)[name] = module._parameters.pop(name)
    for name in ("forward", "_original_forward"):  # TRL's and accelerate's, bound to the original
        vars(replica).pop(name, None)
    return replica


class TrainerSource:
    """The engine reads the trained model's weights in place, so there is nothing to sync."""

    def __init__(self, trainer: Any, packed: PackedModel, suppressed: Sequence[int]) -> None:
        self.trainer, self.packed, self.suppressed = trainer, packed, suppressed
        self.device = trainer.accelerator.device

    @property
    def eos_ids(self) -> Collection[int]:
        return self.trainer.eos_token_ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self.trainer._tokenizer.decode(tokens)

    def autocast(self) -> AbstractContextManager[Any]:
        """As in `generate`, an fp32 model under PEFT runs in fp32: a cast copy would add memory."""
        model = self.packed.model
        if model is not self.trainer.model and model.dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return self.trainer.accelerator.autocast()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """A linear layer's are cast once a round, as autocast would cast them at every step."""
        for prefix, module in self.packed.model.named_modules():
            for name, weight in module.named_parameters(prefix, recurse=False):
                if not _is_quantised(weight):
                    cast = type(module) is nn.Linear and weight.dtype == torch.float32
                    yield name, weight.detach().to(self._dtype if cast else weight.dtype)

    @torch.no_grad()
    def replica(self) -> Network:
        """Raises unless the copy gives the model's own logits."""
        original, model = self.packed.model, _copy(self.packed.model)
        if getattr(self.trainer.args, "cast_lm_head_to_fp32", False):
            vars(model.get_output_embeddings()).pop("forward", None)
        fuse_norms(model)
        with self.autocast():
            self._dtype = autocast_dtype(torch.zeros(1, device=self.device))
            dtypes = {weight.dtype for weight in original.parameters()}
            if hasattr(model, "peft_config") and dtypes <= {self._dtype, torch.float32}:
                fuse_adapters(model)
            head = find_head(model)
            ids = torch.tensor([sum(probe_sequences(model), ())], device=self.device)
            hidden = model.base_model(input_ids=ids, use_cache=False).last_hidden_state
            with in_mode(original, training=False):
                expected = output_logits(original(input_ids=ids, use_cache=False))
            narrowest = min(*dtypes, self._dtype, key=lambda dtype: dtype.itemsize)
            if not same_logits(head.logits(hidden[0]), expected[0], narrowest):
                raise unsupported(model, "a copy of it gives other logits")
        if self.suppressed:
            suppressed = torch.tensor(self.suppressed, device=self.device)
            head = _SuppressingHead(head.linear, head.logit_scale, head.softcap, suppressed)
        network = Network(model, head)
        network.packed = PackedModel(model, self.packed.plan)
        network.packed.use(self.packed.compiler)
        return network
