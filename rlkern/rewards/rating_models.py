"""Local models that rate a text from 1 to 5: causal LMs and reward models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from rlkern.messages import Prompt
from rlkern.models.chat import Chat, defuse
from rlkern.models.loading import pretrained, pretrained_model
from rlkern.models.padding import pad
from rlkern.models.policy import Policy
from rlkern.options import InputError
from rlkern.rewards.batching import map_rows

_REPLY_START = "Rating: "


class RatingModel:
    """What the two kinds of model share: requests that are cut to fit."""

    def __init__(self, name: str, model: Any, tokenizer: Any) -> None:
        self.name, self.model, self.tokenizer = name, model, tokenizer
        config = self.model.config.get_text_config()
        limits = (getattr(config, "max_position_embeddings", None), self.tokenizer.model_max_length)
        self.limit, self.pad_id = min(filter(None, limits)), getattr(config, "pad_token_id", None)

    def encode(self, context: Sequence[str], text: str) -> list[int]:
        raise NotImplementedError

    def rate(self, rows: list[list[int]]) -> Tensor:
        raise NotImplementedError

    def _fitted(self, *texts: str) -> list[int]:
        """Shortens the text to rate, which is the last, until the request fits the model."""
        *context, text = texts
        while len(ids := self.encode(context, text)) > self.limit:
            if not text:
                raise InputError(
                    f"the question {texts[0][:40]!r}... is over the {self.limit} tokens "
                    f"that {self.name!r} takes"
                )
            text = text[: len(text) * self.limit // len(ids)]
        return ids

    def __call__(self, *columns: Sequence[str]) -> list[float]:
        return self.rate(list(map(self._fitted, *columns))).tolist()


def _expected_rating(logits: Tensor) -> Tensor:
    return (logits.float().softmax(1) * torch.arange(1, 6, device=logits.device)).sum(1).clamp(1, 5)


class _LanguageModel(RatingModel):
    """The expected rating over the next tokens 1 to 5: one forward pass and five head rows.

    The pass is packed, so the texts of one question share its tokens.
    """

    def __init__(self, name: str, device: torch.device, request: str) -> None:
        self.network = Policy.load(name, device, trained=False)
        super().__init__(name, self.network.model, self.network.tokenizer)
        self.request, self.chat = request, Chat(self.tokenizer)
        rated = [self._answered("?", digit) for digit in "12345"]
        self.digits = [ids[-1] for ids in rated]
        if len(set(self.digits)) < 5 or any(ids[:-1] != rated[0][:-1] for ids in rated):
            raise InputError(f"{name!r} cannot rate: the ratings 1 to 5 are not one token each")

    def _answered(self, request: str, digit: str) -> list[int]:
        """As a turn of the model's, so that the rating follows any thinking and is not in it."""
        reply = {"role": "assistant", "content": _REPLY_START + digit}
        return list(self.chat.prompts([Prompt(({"role": "user", "content": request}, reply))])[0])

    def encode(self, context: Sequence[str], text: str) -> list[int]:
        # Tokenisers differ in whether the space belongs to the digit, so a digit is cut off.
        return self._answered(self.request.format(*context, text), "1")[:-1]

    @torch.no_grad()
    def rate(self, rows: list[list[int]]) -> Tensor:
        network, linear, ratings = self.network, self.network.head.linear, torch.empty(len(rows))
        sequences = [(*row, self.digits[0]) for row in rows]
        for batch in network.micro_batches([[sequence] for sequence in sequences], None):
            with network.autocast():
                hidden, paths = network.hidden([sequences[i] for i in batch])
            last = hidden[[int(path[-1]) for path in paths]]
            logits = last.float() @ linear.weight[self.digits].float().T
            logits = logits if linear.bias is None else logits + linear.bias[self.digits]
            ratings[batch] = _expected_rating(network.head.transform(logits)).cpu()
        return ratings


class _RewardModel(RatingModel):
    """One output becomes 1 + 4 sigmoid(output); five outputs are the ratings 1 to 5."""

    def __init__(self, name: str, device: torch.device) -> None:
        dtype = torch.float32 if device.type == "cpu" else "auto"
        model = pretrained_model(AutoModelForSequenceClassification, name, dtype=dtype)
        super().__init__(name, model.to(device), pretrained(AutoTokenizer, name))
        if (count := self.model.config.num_labels) not in (1, 5):
            raise InputError(f"{name!r} cannot rate: it has {count} outputs, not 1 or 5")

    def encode(self, context: Sequence[str], text: str) -> list[int]:
        texts = [defuse(part, self.tokenizer) for part in ("\n".join(context), text)]
        if not self.tokenizer.chat_template:
            return self.tokenizer([texts[0]], [texts[1]], verbose=False)["input_ids"][0]
        turns = [{"role": "user", "content": texts[0]}, {"role": "assistant", "content": texts[1]}]
        return self.tokenizer.apply_chat_template(turns, return_dict=True)["input_ids"]

    def rate(self, rows: list[list[int]]) -> Tensor:
        return map_rows(self._rate_padded, rows)

    def _rate_padded(self, rows: list[list[int]]) -> Tensor:
        if self.pad_id is None and len(rows) > 1:  # the model could not find each row's end
            return torch.cat([self._rate_padded([row]) for row in rows])
        ids, mask = pad(rows, self.model.device, value=self.pad_id or 0)
        inputs = {"input_ids": ids, "attention_mask": mask.long()}
        if (
            "token_type_ids" in self.tokenizer.model_input_names
            and not self.tokenizer.chat_template
        ):
            separators = (ids == self.tokenizer.sep_token_id).long()
            inputs["token_type_ids"] = ((separators.cumsum(1) > separators) & mask).long()
        logits = self.model(**inputs).logits.float()
        return 1 + 4 * logits[:, 0].sigmoid() if logits.shape[1] == 1 else _expected_rating(logits)


def load_rating_model(name: str, request: str, device: torch.device) -> RatingModel:
    """`request` is what a causal LM is asked. A reward model sees only the texts."""
    architectures = pretrained(AutoConfig, name).architectures or []
    if any(architecture.endswith("SequenceClassification") for architecture in architectures):
        return _RewardModel(name, device)
    return _LanguageModel(name, device, request)
