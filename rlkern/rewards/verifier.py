"""Rates an explanation from 1 to 5, with a causal LM, a reward model or a Python function."""

import re
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from rlkern.models.lm_head import find_head
from rlkern.models.loading import pretrained, pretrained_model
from rlkern.models.padding import pad
from rlkern.models.text import defuse, encode_prompt
from rlkern.options import InputError, imported
from rlkern.rewards.batching import map_rows

Rate = Callable[[Sequence[str], Sequence[str]], Any]
_REQUEST = (
    "{question}\nExplanation: {explanation}\n\n"
    "Rate how well the explanation justifies the answer, from 1 (poor) to 5 (excellent)."
)
_REPLY_START = "Rating: "


class _Model:
    """What the two kinds of model share: length limits, and batches of similar lengths."""

    def __init__(self, auto_class: Any, name: str, device: torch.device) -> None:
        dtype = torch.float32 if device.type == "cpu" else "auto"
        self.model = pretrained_model(auto_class, name, dtype=dtype).to(device)
        self.name, self.tokenizer = name, pretrained(AutoTokenizer, name)
        config = self.model.config.get_text_config()
        limits = (getattr(config, "max_position_embeddings", None), self.tokenizer.model_max_length)
        self.limit, self.pad_id = min(filter(None, limits)), getattr(config, "pad_token_id", None)

    def encode(self, question: str, explanation: str) -> list[int]:
        raise NotImplementedError

    def rate(self, rows: list[list[int]]) -> Tensor:
        raise NotImplementedError

    def _fitted(self, question: str, explanation: str) -> list[int]:
        """Shortens the explanation until the request fits the model."""
        while len(ids := self.encode(question, explanation)) > self.limit:
            if not explanation:
                raise InputError(
                    f"the question {question[:40]!r}... is over the verifier's {self.limit} tokens"
                )
            explanation = explanation[: len(explanation) * self.limit // len(ids)]
        return ids

    def __call__(self, questions: Sequence[str], explanations: Sequence[str]) -> list[float]:
        return map_rows(self.rate, list(map(self._fitted, questions, explanations))).tolist()


def _expected_rating(logits: Tensor) -> Tensor:
    return (logits.float().softmax(1) * torch.arange(1, 6, device=logits.device)).sum(1).clamp(1, 5)


class LanguageModel(_Model):
    """The expected rating over the next tokens 1 to 5: one forward pass and five head rows."""

    def __init__(self, name: str, device: torch.device, request: str = _REQUEST) -> None:
        super().__init__(AutoModelForCausalLM, name, device)
        self.head, self.request = find_head(self.model), request
        rated = [encode_prompt(self.tokenizer, "?", _REPLY_START + digit) for digit in "12345"]
        self.digits = [ids[-1] for ids in rated]
        if len(set(self.digits)) < 5 or any(ids[:-1] != rated[0][:-1] for ids in rated):
            raise InputError(f"{name!r} cannot verify: the ratings 1 to 5 are not one token each")

    def encode(self, question: str, explanation: str) -> list[int]:
        # Tokenisers differ in whether the space belongs to the digit, so a digit is cut off.
        request = self.request.format(question=question, explanation=explanation)
        return encode_prompt(self.tokenizer, request, _REPLY_START + "1")[:-1]

    def rate(self, rows: list[list[int]]) -> Tensor:
        ids, mask = pad(rows, self.model.device)
        out = self.model.base_model(input_ids=ids, attention_mask=mask.long(), use_cache=False)
        last, linear = out.last_hidden_state[range(len(rows)), mask.sum(1) - 1], self.head.linear
        logits = last.float() @ linear.weight[self.digits].float().T
        logits = logits if linear.bias is None else logits + linear.bias[self.digits]
        return _expected_rating(self.head.transform(logits))


class _RewardModel(_Model):
    """One output becomes 1 + 4 sigmoid(output); five outputs are the ratings 1 to 5."""

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(AutoModelForSequenceClassification, name, device)
        if (count := self.model.config.num_labels) not in (1, 5):
            raise InputError(f"{name!r} cannot verify: it has {count} outputs, not 1 or 5")

    def encode(self, question: str, explanation: str) -> list[int]:
        texts = [defuse(text, self.tokenizer) for text in (question, explanation)]
        if not self.tokenizer.chat_template:
            return self.tokenizer([texts[0]], [texts[1]], verbose=False)["input_ids"][0]
        turns = [{"role": "user", "content": texts[0]}, {"role": "assistant", "content": texts[1]}]
        return self.tokenizer.apply_chat_template(turns, return_dict=True)["input_ids"]

    def rate(self, rows: list[list[int]]) -> Tensor:
        if self.pad_id is None and len(rows) > 1:  # the model could not find each row's end
            return torch.cat([self.rate([row]) for row in rows])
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


def named_function(source: str, role: str) -> Callable[..., Any] | None:
    """The function, if `source` has the form `package.module:function`."""
    return imported(role, source) if re.fullmatch(r"[\w.]+:[\w.]+", source) else None


def checked_ratings(ratings: Any, count: int, role: str, low: int, high: int) -> list[float]:
    ratings = ratings.tolist() if hasattr(ratings, "tolist") else list(ratings)
    if len(ratings) != count:
        raise InputError(f"the {role} gave {len(ratings)} ratings for {count} rows")
    for rating in ratings:
        if not (isinstance(rating, Real) and low <= float(rating) <= high):
            raise InputError(
                f"the {role} gave {rating!r}, which is not a rating from {low} to {high}"
            )
    return [float(rating) for rating in ratings]


class Verifier:
    """`source` is a model's name or folder, a function, or `package.module:function`.

    A function takes lists of questions and explanations, and returns ratings from 1 to 5.
    """

    def __init__(self, source: str | Rate, *, device: torch.device | str = "cpu") -> None:
        self._rate: Rate
        if callable(source):
            self._rate = source
        elif function := named_function(source, "verifier"):
            self._rate = function
        else:
            architectures = pretrained(AutoConfig, source).architectures or []
            classifies = any(name.endswith("SequenceClassification") for name in architectures)
            self._rate = (_RewardModel if classifies else LanguageModel)(
                source, torch.device(device)
            )

    def __call__(self, questions: Sequence[str], explanations: Sequence[str]) -> list[float]:
        if len(questions) != len(explanations):
            raise InputError(f"{len(questions)} questions, but {len(explanations)} explanations")
        ratings = self._rate(questions, explanations) if questions else []
        return checked_ratings(ratings, len(questions), "verifier", 1, 5)
