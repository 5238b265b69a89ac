"""Sentence embeddings by mean pooling, as MiniLM and E5 were trained."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from rlkern.models.chat import defuse
from rlkern.models.loading import pretrained, pretrained_model
from rlkern.models.padding import pad
from rlkern.rewards.batching import map_rows


class Embedder:
    def __init__(self, name: str, device: torch.device, max_tokens: int = 512) -> None:
        self.model = pretrained_model(AutoModel, name, dtype=torch.float32).to(device)
        self.tokenizer = pretrained(AutoTokenizer, name)
        self.limit = min(max_tokens, self.model.config.max_position_embeddings)

    def _pooled(self, rows: list[list[int]]) -> Tensor:
        ids, mask = pad(rows, self.model.device)
        hidden = self.model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        return torch.nn.functional.normalize((hidden.float() * mask[..., None]).sum(1))

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """A unit vector for each of one or more texts, on the CPU."""
        plain = [defuse(text, self.tokenizer) for text in texts]
        rows = self.tokenizer(plain, truncation=True, max_length=self.limit)["input_ids"]
        # A tokeniser that adds no tokens of its own gives none for a blank text.
        return map_rows(self._pooled, [row or [0] for row in rows])
