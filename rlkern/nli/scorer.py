"""Pairs of texts in, label probabilities out."""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rlkern.kernels import backends
from rlkern.kernels.head.matmuls import matmul_dtype
from rlkern.models.chat import defuse
from rlkern.models.loading import pretrained, pretrained_model
from rlkern.nli.deberta import PackedDeberta
from rlkern.nli.graphs import GraphedEncoder
from rlkern.nli.packing import Encoded
from rlkern.nli.padded import PaddedEncoder
from rlkern.options import InputError, check_count

MAX_CHARACTERS = 1_000_000  # in one text
_CHUNK, _CHUNK_CHARACTERS = 256, 2**16  # the most to tokenise while the chunk before runs
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _entailment_index(name: str, labels: Sequence[str]) -> int:
    found = [i for i, label in enumerate(labels) if label.strip().lower().startswith("entail")]
    if len(found) != 1 or len(labels) < 2:
        raise InputError(
            f"{name!r} has the labels {list(labels)}; its config's id2label must name "
            "exactly one of two or more 'entailment'"
        )
    return found[0]


def _check_texts(name: str, texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError(f"{name} must be a list of strings, not one string")
    for i, text in enumerate(texts := list(texts)):
        if not isinstance(text, str):
            raise TypeError(f"{name}[{i}] must be a string, not {type(text).__name__}")
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{name}[{i}] is over the limit of {MAX_CHARACTERS} characters")
    return texts


class NLIScorer:
    """Scores (premise, hypothesis) pairs with an NLI checkpoint from the hub or a folder.

    DeBERTa-v2 and -v3 run on a packed encoder, and other models through transformers. `dtype` is
    that of the matmuls: by default fp16 for DeBERTa on a GPU, and otherwise fp32.
    `truncated` counts the pairs so far whose premise was cut to fit `max_length` tokens.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        max_length: int | None = None,
        batch_tokens: int | None = None,
        backend: str = "auto",
    ) -> None:
        name = os.fspath(model)
        if dtype not in (None, *_DTYPES):
            raise TypeError(f"dtype must be one of {_DTYPES}, not {dtype!r}")
        self.device = backends.resolve_device(device)
        on_gpu = self.device.type == "cuda"
        self.batch_tokens = (16384 if on_gpu else 2048) if batch_tokens is None else batch_tokens
        check_count("batch_tokens", self.batch_tokens)
        network = pretrained_model(AutoModelForSequenceClassification, name, dtype=torch.float32)
        self.tokenizer, config = pretrained(AutoTokenizer, name), network.config
        self.labels = [config.id2label[i] for i in range(config.num_labels)]
        self._entailment = _entailment_index(name, self.labels)

        reserved = 2 if "roberta" in config.model_type else 0  # its positions start at 2
        positions = getattr(config, "max_position_embeddings", 512) - reserved
        limit = min(self.tokenizer.model_max_length, positions)
        self.max_length = limit if max_length is None else max_length
        check_count("max_length", self.max_length)
        if self.max_length > limit:
            raise InputError(f"max_length is {max_length}, but {name!r} takes {limit} tokens")

        packed = config.model_type == "deberta-v2"
        wanted = dtype or (torch.float16 if packed and on_gpu else torch.float32)
        self.dtype = matmul_dtype(wanted, self.device)
        backend = backends.choose(backend, self.device, self.dtype)
        self._encoder: Any
        if packed:
            self._encoder = PackedDeberta(
                network, self.device, self.dtype, self.max_length, backend
            )
            if on_gpu and backend in backends.TRITON:
                self._encoder = GraphedEncoder(self._encoder)
        else:
            self._encoder = PaddedEncoder(network.to(self.device, self.dtype), self.tokenizer)
        self._packed, self._lock, self.truncated = packed, threading.Lock(), 0

    def entailment(self, premises: Sequence[str], hypotheses: Sequence[str]) -> Tensor:
        """P(the premise entails the hypothesis) for each pair, as float32 on the CPU."""
        return self.probabilities(premises, hypotheses)[:, self._entailment].contiguous()

    @torch.no_grad()
    def probabilities(self, premises: Sequence[str], hypotheses: Sequence[str]) -> Tensor:
        """[pairs, labels], in the order of `labels`, as float32 on the CPU."""
        left, right = _check_texts("premises", premises), _check_texts("hypotheses", hypotheses)
        if len(left) != len(right):
            raise InputError(f"there are {len(left)} premises but {len(right)} hypotheses")
        pairs = list(zip(left, right, strict=True))
        if not pairs:
            return torch.empty(0, len(self.labels), dtype=torch.float32)
        places = {pair: i for i, pair in reversed(list(enumerate(pairs)))}
        logits: list[Tensor] = []
        done: list[tuple[int, bool]] = []
        with self._lock, torch.autocast(self.device.type, enabled=False):
            for batch in self._batches(places):
                logits.append(self._encoder(batch))
                done += [(encoded.place, encoded.cut) for encoded in batch]
            row_of = {place: row for row, (place, _) in enumerate(done)}
            rows = [row_of[places[pair]] for pair in pairs]
            self.truncated += sum(done[row][1] for row in rows)
            result = torch.cat(logits).float().softmax(1).cpu()
        if not result.isfinite().all():
            raise FloatingPointError(f"the NLI model's scores are not finite in {self.dtype}")
        return result[rows]

    def _batches(self, places: dict[tuple[str, str], int]) -> Iterator[list[Encoded]]:
        """Batches within the token budget, each sorted by length."""
        batch: list[Encoded] = []
        tokens = longest = 0
        for encoded in self._stream(places):
            tokens, longest = tokens + len(encoded.ids), max(longest, len(encoded.ids))
            size = tokens if self._packed else longest * (len(batch) + 1)
            if batch and size > self.batch_tokens:
                yield sorted(batch, key=Encoded.length)
                batch, tokens, longest = [], len(encoded.ids), len(encoded.ids)
            batch.append(encoded)
        yield sorted(batch, key=Encoded.length)

    def _stream(self, places: dict[tuple[str, str], int]) -> Iterator[Encoded]:
        chunks: list[list[tuple[tuple[str, str], int]]] = [[]]
        for pair in sorted(places, key=lambda pair: len(pair[0]) + len(pair[1])):
            if len(chunks[-1]) >= min(_CHUNK, _CHUNK_CHARACTERS / (1 + sum(map(len, pair)))):
                chunks.append([])
            chunks[-1].append((pair, places[pair]))
        with ThreadPoolExecutor(1) as ahead:  # the tokeniser releases the GIL
            ready = self._encode(chunks[0])
            for chunk in chunks[1:]:
                following = ahead.submit(self._encode, chunk)
                yield from ready
                ready = following.result()
            yield from ready

    def _encode(self, items: list[tuple[tuple[str, str], int]]) -> list[Encoded]:
        tokenizer, limit = self.tokenizer, self.max_length
        keep = [tokenizer.mask_token] if tokenizer.mask_token else []
        texts = [[defuse(pair[side], tokenizer, keep) for pair, _ in items] for side in (0, 1)]
        whole = tokenizer(*texts, return_attention_mask=False, verbose=False)
        results = []
        for i, (_, place) in enumerate(items):
            found, at, cut = whole, i, len(whole["input_ids"][i]) > limit
            if cut:
                premise, hypothesis = [texts[0][i]], [texts[1][i]]
                size = len(tokenizer([""], hypothesis, verbose=False)["input_ids"][0])
                if size >= limit:
                    raise InputError(
                        f"hypotheses[{place}] takes {size} of the model's {limit} tokens, which "
                        "leaves none for the premise; a hypothesis is never cut"
                    )
                found = tokenizer(premise, hypothesis, truncation="only_first", max_length=limit)
                at = 0
            types = found["token_type_ids"][at] if "token_type_ids" in found else None
            results.append(Encoded(place, found["input_ids"][at], types, cut))
        return sorted(results, key=Encoded.length)
