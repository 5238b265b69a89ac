"""The model that is trained, its tokeniser, and frozen replicas of it."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from rlkern.models import causal_lm, lora
from rlkern.models.batching import device_budget
from rlkern.models.chat import Chat
from rlkern.models.compiling import Compiler, repays
from rlkern.models.fsdp import Root, shard
from rlkern.models.layers import add_liger, decoder_layers, fuse_norms
from rlkern.models.lm_head import find_head
from rlkern.models.network import Network
from rlkern.models.probing import check_compiled, probe_packing
from rlkern.models.saving import Origin, write
from rlkern.models.text_model import make_whole, path_of, point_at_text, take_towers
from rlkern.models.tuning import Tuning
from rlkern.models.weights import bind, copy_modules, fingerprint, hollow, whole
from rlkern.options import SAVE_DTYPES, InputError

_FULL = Tuning()


def compute_dtype(device: torch.device) -> torch.dtype:
    bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    return torch.bfloat16 if bf16 else torch.float32


class Policy(Network):
    """The model that is trained, with its tokeniser, its head and frozen replicas of it.

    `model` is a copy of the given model's modules around the same weights. Fused layers, new
    adapters and sharding go on the copy, and towers for images or sound are left out of it, so the
    given model stays an ordinary one. `save` writes the whole model, and `close` hands it back.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        device: torch.device | None = None,
        tuning: Tuning = _FULL,
    ) -> None:
        """Takes the model in the dtype that it has. `load` checks it first, and makes it fp32."""
        self._given, self._home, self.origin = model, model.device, Origin(model.dtype)
        device = device or self._home
        # Dropout stays off, so that the policy that is trained is the one that sampled.
        copied = copy_modules(model.cpu() if tuning.fsdp else model, Tensor.detach).eval()
        model = lora.unwrap(copied)
        adapted: Any = None if model is copied else copied
        self._adds_lora = bool(tuning.lora_rank) and adapted is None
        self.tokenizer = tokenizer
        self.tuning = lora.continued(adapted, tuning) if adapted else tuning

        point_at_text(model)
        super().__init__(model, find_head(model))
        self.dtype = compute_dtype(device)
        self.system_prompt: str | None = None  # set these two before `chat` is first used
        self.template_kwargs: Mapping[str, Any] | None = None
        self.with_tools = False  # whether it is trained on prompts that have tools
        config = model.config.get_text_config()
        self.max_positions = getattr(config, "max_position_embeddings", None)
        self._set_towers_aside()

        add_liger(model, device) if tuning.liger else fuse_norms(model)
        if self._adds_lora:
            adapted = lora.add_lora(model, tuning, self._towers)
        if adapted:
            lora.fuse_adapters(model)
        self._template, self._adapted = hollow(nn.ModuleList([model, adapted]))
        self._template.to(device)
        self.root = Root(model)
        shard(self.root, device, self.dtype) if tuning.fsdp else model.to(device)
        self._choose_forward()

    def _choose_forward(self) -> None:
        """Packs the model if that passes its check on the device and in the dtype of the run."""
        model, tuning = self.model, self.tuning
        self.checkpointing = tuning.gradient_checkpointing and bool(decoder_layers(model))
        shards = torch.distributed.get_world_size() if tuning.fsdp else 1
        self.default_budget = device_budget(model, self.device, self.checkpointing, shards)

        def logits(**inputs: Any) -> tuple[Tensor]:
            return (self.head.logits(model.base_model(**inputs).last_hidden_state),)

        with self.autocast():
            found = probe_packing(model, self.device, lambda **x: self._probe(partial(logits, **x)))
        self.packed, self.why_plain = (None, found) if isinstance(found, str) else (found, "")
        if tuning.compile is not None:
            self.plan_run(0)

    def _probe(self, function: Callable[[], Any]) -> Any:
        """Runs a pass that has no backward, which is when FSDP would shard the root again."""
        try:
            return self.root(function)
        finally:
            if self.tuning.fsdp:
                self.root.reshard()  # type: ignore[operator]

    def plan_run(self, tokens: int) -> bool:
        """Compiles the layers if `tuning.compile` says so, or a run of `tokens` a rank repays it.

        Returns whether they are compiled. Every rank calls this with the same number, before it
        makes replicas.
        """
        wanted = self.tuning.compile
        if wanted is None:
            wanted = repays(self.model, self.device, tokens)
        if self.packed and wanted and not self.packed.compiler:
            self.why_eager = "none of its layers has just attention to mix tokens"
            with self.autocast():
                check_compiled(self.packed, self._probe, self.device, self.dtype, Compiler())
        elif self.tuning.compile is not True:
            asked = self.tuning.compile is False
            self.why_eager = "that is turned off" if asked else "the run is too short to repay it"
        return bool(self.packed and self.packed.compiled)

    def _set_towers_aside(self) -> None:
        """A run's checkpoints identify and name weights as AutoModelForCausalLM's class has them.

        For some multimodal checkpoints, such as Qwen3.5's, that class is the text model alone.
        """
        model = self.model
        auto_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), type(model))
        with_towers, self._towers = fingerprint(model), take_towers(model)
        text_alone = bool(self._towers) and auto_class is not type(model)
        self.fingerprint = fingerprint(model) if text_alone else with_towers
        self._body_path = path_of(model, model.base_model) if text_alone else "model"

    @staticmethod
    def load(
        model: str | Path | nn.Module,
        device: torch.device,
        tuning: Tuning = _FULL,
        *,
        tokenizer: Any = None,
        trained: bool = True,
    ) -> "Policy":
        """From a checkpoint or an adapter, by name or folder; or from a model or a PeftModel.

        Trained weights become fp32. A loaded model is trained in place: see `close`.
        """
        by_name, in_bf16 = isinstance(model, str | Path), compute_dtype(device) == torch.bfloat16
        loaded: Any = model
        if by_name:
            loaded, tokenizer, origin = causal_lm.load(
                str(model),
                tokenizer,
                frozen=bool(tuning.lora_rank) or not trained,
                keep_frozen=in_bf16,
            )
        else:
            tokenizer, origin = causal_lm.accept(model, tokenizer)
        all_frozen = not trained or (tuning.lora_rank and lora.unwrap(loaded) is loaded)
        if not (all_frozen or any(weight.requires_grad for weight in loaded.parameters())):
            raise InputError(
                "every weight of the model is frozen (load a PeftModel with is_trainable=True)"
            )
        if not (all_frozen and in_bf16):
            causal_lm.widen(loaded, keep_frozen=in_bf16)
        policy = Policy(loaded, tokenizer, device, tuning)
        policy.origin = origin
        if by_name:
            policy._given = None  # nobody holds it, and its weights would stay in host memory
        elif trained and torch.distributed.is_initialized() and not tuning.fsdp:
            for weight in policy.trainable().values():  # each rank drew its own new weights
                torch.distributed.broadcast(weight.detach(), 0)
        return policy

    def describe(self) -> str:
        """One line: the class, the parameters and the dtypes."""
        text = sum(weight.numel() for weight in self.model.parameters())
        towers = sum(weight.numel() for weight in nn.ModuleList(self._towers.values()).parameters())
        trained = sum(weight.numel() for weight in self.trainable().values())
        how = f" (LoRA rank {self.tuning.lora_rank})" if self.tuning.lora_rank else ""
        aside = f", {towers:,} outside the text model" if towers else ""
        return (
            f"{type(self.model).__name__}, {text + towers:,} parameters{aside}, {trained:,} "
            f"trained{how}, computing in {str(self.dtype).removeprefix('torch.')}"
        )

    @cached_property
    def chat(self) -> Chat:
        named = self.model.generation_config.eos_token_id
        ids = [i for i in (named if isinstance(named, list) else [named]) if i is not None]
        options: Any = {
            "system_prompt": self.system_prompt,
            "template_kwargs": self.template_kwargs,
        }
        return Chat(self.tokenizer, ids, **options)

    @cached_property
    def eos_ids(self) -> list[int]:
        """The tokens that end a turn."""
        return self.chat.stop_ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self.chat.decode(tokens)

    def autocast(self) -> torch.autocast:
        # Its cache would hold a second copy of the weights for the length of a forward pass.
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def trainable(self) -> dict[str, nn.Parameter]:
        """The trained weights, by their names in a run's checkpoints."""
        return {
            name.replace(self._body_path, "model", 1): weight
            for name, weight in self.model.named_parameters()
            if weight.requires_grad
        }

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
        model = hollow(self._template)
        head = replace(self.head, linear=model.get_submodule(path_of(self.model, self.head.linear)))
        return self.like(model, head)

    def frozen(self, *, copied: bool = True) -> Network:
        """The policy as it is now. Under LoRA only the adapters are copied."""
        replica = self.replica()
        bind(replica.model, dict(self.weights(copied=copied)))
        return replica

    def host_weights(self, keep: bool) -> dict[str, Tensor]:
        """For `save`. Every rank calls this, and those that do not `keep` them get none."""
        named = dict(self.model.named_parameters(remove_duplicate=False))
        gathered = ((id(weight), whole(weight)) for weight in self.model.parameters())
        on_host = {key: weight.cpu() for key, weight in gathered if keep}
        return {name: on_host[id(weight)] for name, weight in named.items() if keep}

    def _assembled(self, weights: Mapping[str, Tensor]) -> tuple[Any, Any]:
        """The whole model on the host, and PEFT's wrapper if it has adapters."""
        model, adapted = hollow(nn.ModuleList([self._template, self._adapted])).cpu()
        bind(model, weights)
        towers = {
            path: copy_modules(tower, Tensor.cpu).cpu() for path, tower in self._towers.items()
        }
        make_whole(model, towers)
        return model, adapted

    def save(self, weights: Mapping[str, Tensor], folder: Path, dtype: str = "float32") -> None:
        """A checkpoint like the original. Adapters are merged, and also saved alone in adapter/.

        `dtype` is one of `SAVE_DTYPES`, where "auto" is the original's.
        """
        if dtype not in SAVE_DTYPES:
            raise InputError(f"the dtype to save in must be one of {SAVE_DTYPES}, not {dtype!r}")
        model, adapted = self._assembled(weights)
        tokenizer = self.tokenizer
        if self.with_tools and self.chat.tools_as_text:  # so that it is served as it was trained
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.chat_template = self.chat.serving_template
        if adapted:
            adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
            tokenizer.save_pretrained(folder / "adapter")
            model = lora.merged(adapted)
        write(model, self.origin, folder, dtype)
        tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def close(self) -> None:
        """Leaves the trained weights in the model that was given, and ends this policy's use.

        Adapters that rlkern added are merged into it, in fp32; a PeftModel keeps its own apart.
        Every rank calls this. It does nothing the second time, or if the model came by name.
        """
        given, self._given = self._given, None
        if given is None:
            return
        if self._adds_lora:
            trained = lora.merged(self._assembled(self.host_weights(True))[1])
            given.cpu().float()
        else:
            trained = self.model
        targets = dict(lora.unwrap(given).named_parameters())
        for name, weight in trained.named_parameters():
            if self._adds_lora or weight.requires_grad:
                targets[name].copy_(whole(weight))
        if self._adds_lora or self._adapted is None:
            setattr(given, lora.CHANGED, True)
        bind(self.model, None)
        self.model = given
        try:
            given.to(self._home)
        except torch.OutOfMemoryError:
            given.cpu()
            warnings.warn("the trained model is on the CPU: it does not fit its GPU", stacklevel=2)
