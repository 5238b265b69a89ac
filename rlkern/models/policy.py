"""The model that is trained, its tokeniser, and frozen replicas of it."""

import copy
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlkern.head.checks import is_sharded
from rlkern.models.fsdp import Root, shard
from rlkern.models.layers import add_liger, checkpoint_layers, fuse_norms
from rlkern.models.lm_head import find_head, unsupported
from rlkern.models.loading import pretrained, pretrained_model
from rlkern.models.lora import add_lora
from rlkern.models.network import Network
from rlkern.models.probing import packing_limit
from rlkern.models.text import encode_after_reply
from rlkern.models.tuning import Tuning

_FULL = Tuning()


def compute_dtype(device: torch.device) -> torch.dtype:
    bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    return torch.bfloat16 if bf16 else torch.float32


def whole(tensor: Tensor) -> Tensor:
    """A weight or its optimiser state. If it is sharded, every process must ask for it."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


def _hollow(module: nn.Module) -> Any:
    """A copy with no weights."""
    empty = {id(p): nn.Parameter(p.new_empty(0), False) for p in module.parameters()}
    return copy.deepcopy(module, empty)


def bind(model: nn.Module, weights: Mapping[str, Tensor] | None) -> None:
    """Gives a replica these tensors as its weights, with no copy; or takes its weights away."""
    wrapped: dict[int, nn.Parameter] = {}
    for prefix, module in model.named_modules():
        for name, old in module._parameters.items():
            if old is not None:
                new = (
                    old.new_empty(0) if weights is None else weights[f"{prefix}.{name}".lstrip(".")]
                )
                key = id(old if weights is None else new)
                module._parameters[name] = wrapped.setdefault(key, nn.Parameter(new, False))


class Policy(Network):
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        device: torch.device | None = None,
        tuning: Tuning = _FULL,
    ) -> None:
        # Dropout stays off, so that the policy that is trained is the one that sampled.
        super().__init__(model.eval(), find_head(model), model.config._attn_implementation, 0)
        self.tokenizer, self.tuning, device = tokenizer, tuning, device or model.device
        named = (model.generation_config.eos_token_id, tokenizer.eos_token_id)
        ids = [i for value in named for i in (value if isinstance(value, list) else [value])]
        self.eos_ids = [i for i in dict.fromkeys(reversed(ids)) if i is not None]
        if not self.eos_ids:
            raise unsupported(model, "it names no end-of-sequence token")
        config = model.config.get_text_config()
        self.max_positions = getattr(config, "max_position_embeddings", None)
        self.packs_to, self.dtype = packing_limit(self), compute_dtype(device)
        samples = torch.cat([p.detach().flatten()[:64].float().cpu() for p in model.parameters()])
        self.fingerprint = hashlib.sha256(samples.numpy().tobytes()).hexdigest()

        add_liger(model, device) if tuning.liger else fuse_norms(model)
        adapted: Any = add_lora(model, tuning) if tuning.lora_rank else None
        self._template, self._adapted = _hollow(nn.ModuleList([model, adapted]))
        self._template.to(device)
        if tuning.gradient_checkpointing:
            checkpoint_layers(model)
        self.root = Root(model)
        shard(self.root, device, self.dtype) if tuning.fsdp else model.to(device)

    @staticmethod
    def load(
        name: str, device: torch.device, tuning: Tuning = _FULL, *, trained: bool = True
    ) -> "Policy":
        """Trained weights are fp32: a bf16 weight loses updates of the size that RL makes."""
        as_saved = (tuning.lora_rank or not trained) and compute_dtype(device) == torch.bfloat16
        model = pretrained_model(
            AutoModelForCausalLM, name, dtype="auto" if as_saved else torch.float32
        )
        return Policy(model, pretrained(AutoTokenizer, name), device, tuning)

    @cached_property
    def end_of_turn(self) -> int:
        """The end-of-sequence token that closes a reply in the model's chat format."""
        if not self.tokenizer.chat_template:
            return self.eos_ids[0]
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
        closing = self.tokenizer.apply_chat_template(turns, tokenize=False).rpartition("REPLY")[2]
        ids = self.tokenizer(closing, add_special_tokens=False)["input_ids"]
        return next((i for i in ids if i in self.eos_ids), self.eos_ids[0])

    def user_turn(self, text: str) -> tuple[int, ...]:
        """The tokens from the end of a reply to the start of the next, if a user says `text`."""
        ids = encode_after_reply(self.tokenizer, text)
        closes = self.end_of_turn in ids and self.tokenizer.chat_template
        return ids[ids.index(self.end_of_turn) + 1 :] if closes else ids

    def autocast(self) -> torch.autocast:
        # Its cache would hold a second copy of the weights for the length of a forward pass.
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def weights(self, *, copied: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Each weight whole, in the dtype that a forward pass uses it in.

        Unless `copied`, it may share its memory with the weight that training changes.
        """
        for prefix, module in self.model.named_modules():
            for name, weight in module.named_parameters(prefix, recurse=False):
                multiplied = weight.dim() > 1 and not isinstance(module, nn.Embedding)
                dtype = self.dtype if multiplied else weight.dtype
                yield name, whole(weight.detach().to(dtype, copy=copied and weight.requires_grad))

    def replica(self) -> Network:
        """The same model with no weights until `bind`. It is never sharded, so it runs alone."""
        model = _hollow(self._template)
        name = next(n for n, module in self.model.named_modules() if module is self.head.linear)
        head = replace(self.head, linear=model.get_submodule(name))
        return Network(model, head, self.plain, self.packs_to)

    def frozen(self, *, copied: bool = True) -> Network:
        """The policy as it is now. Under LoRA only the adapters are copied."""
        replica = self.replica()
        bind(replica.model, dict(self.weights(copied=copied)))
        return replica

    def host_weights(self, keep: bool) -> dict[str, Tensor]:
        """For `save`. Every process calls this, and those that do not `keep` them get none."""
        named = dict(self.model.named_parameters(remove_duplicate=False))
        # LoRA is merged in place, so those must be copies.
        gathered = ((id(p), whole(p)) for p in self.model.parameters())
        found = {key: own.to("cpu", copy=bool(self._adapted)) for key, own in gathered if keep}
        return {name: found[id(weight)] for name, weight in named.items() if keep}

    def save(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        """A model for `from_pretrained`. LoRA is merged, and also saved alone in adapter/."""
        model, adapted = _hollow(nn.ModuleList([self._template, self._adapted])).cpu()
        bind(model, weights)
        if adapted:
            adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
            # A 16-bit weight would lose most of a small update.
            model = adapted.float().merge_and_unload()
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
