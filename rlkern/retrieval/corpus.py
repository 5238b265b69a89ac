"""Reads the passages that a recipe searches, and builds the retrievers over them."""

from collections.abc import Sequence

import torch

from rlkern.options import InputError
from rlkern.retrieval.config import RetrievalConfig
from rlkern.retrieval.local import BM25Retriever, DenseRetriever, RandomRetriever
from rlkern.retrieval.passage import Passage, Retriever
from rlkern.retrieval.remote import HTTPRetriever
from rlkern.rewards.embeddings import Embedder
from rlkern.train.data import Row, read_rows
from rlkern.train.examples import digest
from rlkern.train.trainer import Trainer


def _passage(row: Row, position: int) -> Passage:
    id = row.text("id") if row.has("id") else str(position)
    if row.has("contents"):
        return Passage.from_contents(id, row.text("contents"))
    return Passage(id, row.text("title") if row.has("title") else "", row.text("contents", "text"))


def read_corpus(path: str) -> list[Passage]:
    """Rows hold `contents`, as in Search-R1, or `text` and an optional `title`."""
    return [_passage(row, position) for position, row in enumerate(read_rows(path))]


def build_retrievers(
    config: RetrievalConfig, passages: Sequence[Passage] | None, device: torch.device, seed: int
) -> tuple[Retriever, Retriever]:
    """The retrievers for training and for evaluation. Two of one kind share their index."""

    def build(kind: str) -> Retriever:
        if kind == "http" and config.retriever_url:
            url = config.retriever_url
            return HTTPRetriever(url, config.retriever_timeout, config.retriever_retries).probed()
        if not passages:
            raise InputError(f"the {kind} retriever needs --corpus FILE; or give --retriever-url")
        if kind == "dense":
            return DenseRetriever(passages, Embedder(config.dense_model, device))
        return RandomRetriever(passages, seed) if kind == "random" else BM25Retriever(passages)

    training, evaluation = config.retriever_kinds
    first = build(training)
    return first, first if evaluation == training else build(evaluation)


def retrievers_for(
    trainer: Trainer, config: RetrievalConfig, example: Sequence[Passage] | None
) -> tuple[Retriever, Retriever]:
    """For training and for evaluation, over `--corpus` or else a recipe's example."""
    passages = read_corpus(config.corpus) if config.corpus else example
    trainer.inputs["corpus"] = digest(map(ascii, passages or ()))
    return build_retrievers(config, passages, trainer.ranks.device, trainer.config.seed)
