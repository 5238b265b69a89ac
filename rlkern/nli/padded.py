"""Any other NLI model, through transformers on a batch of similar lengths."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rlkern.models.padding import pad
from rlkern.nli.packing import Encoded


class PaddedEncoder:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.pad_id = next(
            i for i in (model.config.pad_token_id, tokenizer.pad_token_id, 0) if i is not None
        )

    def __call__(self, batch: Sequence[Encoded]) -> Tensor:
        device = self.model.device
        ids, mask = pad([encoded.ids for encoded in batch], device, value=self.pad_id)
        inputs = {"input_ids": ids, "attention_mask": mask.long()}
        if batch[0].types is not None:
            inputs["token_type_ids"] = pad([encoded.types or [] for encoded in batch], device)[0]
        return self.model(**inputs).logits
