"""A causal LM as a policy: prompts and completions in, hidden states out."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from rlkern.models.head import find_head, unsupported
from rlkern.models.loading import pretrained, pretrained_model
from rlkern.models.padding import pad

Tokens = tuple[int, ...]


class Context:
    """Rows that are part-way through the model, with their cache."""

    def __init__(self, body: Any, prompts: Sequence[Tokens], device: torch.device) -> None:
        """Each distinct prompt goes through the model once."""
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        ids, mask = pad(list(distinct), device, left=True)
        self.body, self.cache, self.mask = body, None, mask[:, :0]
        # transformers renamed this argument within the versions that rlkern supports.
        renamed = "cache" in inspect.signature(body.forward).parameters
        self.cache_name = "cache" if renamed else "past_key_values"
        hidden = self.extend(ids, mask)
        rows = torch.tensor([distinct[prompt] for prompt in prompts], device=device)
        self.last_hidden = hidden[:, -1].index_select(0, rows)
        if len(distinct) < len(prompts):
            self.select(rows)

    def extend(self, ids: Tensor, mask: Tensor) -> Tensor:
        self.mask = torch.cat([self.mask, mask], 1)
        # Positions count real tokens, or left padding would move them.
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        out = self.body(
            input_ids=ids,
            attention_mask=self.mask.long(),
            position_ids=positions,
            use_cache=True,
            **{self.cache_name: self.cache},
        )
        self.cache = getattr(out, self.cache_name)
        return out.last_hidden_state

    def select(self, rows: Tensor) -> None:
        assert self.cache is not None
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]


class HeadInput(NamedTuple):
    """The first four arguments of rlkern's losses."""

    hidden: Tensor
    weight: Tensor
    targets: Tensor
    mask: Tensor


class Policy:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        # Dropout stays off, so that the policy that is trained is the one that sampled.
        self.model, self.tokenizer = model.eval(), tokenizer
        self.head = find_head(model)
        named = (model.generation_config.eos_token_id, tokenizer.eos_token_id)
        ids = [i for value in named for i in (value if isinstance(value, list) else [value])]
        self.eos_ids = [i for i in dict.fromkeys(reversed(ids)) if i is not None]
        if not self.eos_ids:
            raise unsupported(model, "it names no end-of-sequence token")
        self.max_positions = getattr(
            model.config.get_text_config(), "max_position_embeddings", None
        )
        self.shares_prompts = self._probe_cache()

    @staticmethod
    def load(name: str, device: torch.device) -> "Policy":
        """Weights are fp32: a bf16 weight loses updates of the size that RL makes."""
        model = pretrained_model(AutoModelForCausalLM, name, dtype=torch.float32)
        return Policy(model.to(device), pretrained(AutoTokenizer, name))

    @property
    def device(self) -> torch.device:
        return self.head.linear.weight.device

    @cached_property
    def end_of_turn(self) -> int:
        """The end-of-sequence token that closes a reply in the model's chat format."""
        if not self.tokenizer.chat_template:
            return self.eos_ids[0]
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
        closing = self.tokenizer.apply_chat_template(turns, tokenize=False).rpartition("REPLY")[2]
        ids = self.tokenizer(closing, add_special_tokens=False)["input_ids"]
        return next((i for i in ids if i in self.eos_ids), self.eos_ids[0])

    def start(self, prompts: Sequence[Tokens]) -> Context:
        return Context(self.model.base_model, prompts, self.device)

    def head_input(self, prompts: Sequence[Tokens], completions: Sequence[Tokens]) -> HeadInput:
        """The hidden state before each completion token, [B, L, H]."""
        targets, mask = pad(completions, self.device)
        if self.shares_prompts:
            context = self.start(prompts)
            hidden = context.last_hidden[:, None]
            if targets.shape[1] > 1:
                hidden = torch.cat([hidden, context.extend(targets[:, :-1], mask[:, :-1])], 1)
        else:
            hidden = self._plain_hidden(prompts, completions)
        return HeadInput(hidden, self.head.linear.weight, targets, mask)

    def _plain_hidden(self, prompts: Sequence[Tokens], completions: Sequence[Tokens]) -> Tensor:
        ids, mask = pad([p + c for p, c in zip(prompts, completions, strict=True)], self.device)
        out = self.model.base_model(input_ids=ids, attention_mask=mask.long(), use_cache=False)
        starts = torch.tensor([len(prompt) - 1 for prompt in prompts], device=self.device)
        steps = torch.arange(max(map(len, completions)), device=self.device)
        at = (starts[:, None] + steps).clamp(max=ids.shape[1] - 1)
        return out.last_hidden_state.take_along_dim(at[..., None], 1)

    @torch.no_grad()
    def _probe_cache(self) -> bool:
        """Checks padded, cached decoding against the plain forward pass.

        Returns whether gradients can flow through the cache; recurrent state is updated in place.
        """
        prompts, completions = [(1, 2, 3, 4), (2,), (1, 2, 3, 4)], [(3, 1), (4, 1), (2, 1)]
        try:
            context = self.start(prompts)
            ids, mask = pad(completions, self.device)
            cached = context.extend(ids[:, :1], mask[:, :1])[:, 0]
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise unsupported(self.model, f"decoding with a cache failed ({error})") from error
        plain = self._plain_hidden(prompts, completions)[:, 1]
        if not (cached - plain).norm() <= 1e-2 * plain.norm():
            raise unsupported(self.model, "padded decoding does not match its plain forward pass")
        layers = getattr(context.cache, "layers", [None])
        return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
