"""The options that choose a retriever."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rlkern.options import InputError, check_choice, check_count, check_number, option
from rlkern.retrieval.local import BM25Retriever, DenseRetriever, RandomRetriever
from rlkern.retrieval.passage import Passage, Retriever
from rlkern.retrieval.remote import HTTPRetriever
from rlkern.rewards.embeddings import Embedder
from rlkern.rewards.service import check_url

_KINDS = ("bm25", "dense", "random", "http")


@dataclass(frozen=True)
class RetrievalConfig:
    corpus: str | None = option(
        None, "the passages to search, as rows of id and contents", free=True
    )
    retriever_url: str | None = option(
        None, "a server with Search-R1's /retrieve protocol", free=True
    )
    retriever: str | None = option(
        None, "bm25, dense, random or http (default: http with --retriever-url, else bm25)"
    )
    eval_retriever: str | None = option(None, "the retriever to evaluate with (default: the same)")
    dense_model: str = option("intfloat/e5-small-v2", "the dense retriever's E5 model")
    top_k: int = option(3, "passages for each search")
    retriever_timeout: float = option(30.0, "seconds to wait for the retrieval server", free=True)
    retriever_retries: int = option(
        3, "further attempts after the retrieval server fails", free=True
    )

    @property
    def retriever_kinds(self) -> tuple[str, str]:
        """For training, and for evaluation."""
        kind = self.retriever or ("http" if self.retriever_url else "bm25")
        return kind, self.eval_retriever or kind

    def check(self) -> None:
        for name, kind in zip(("retriever", "eval_retriever"), self.retriever_kinds, strict=True):
            check_choice(name, kind, _KINDS)
        check_count("top_k", self.top_k)
        check_number("retriever_timeout", self.retriever_timeout, above=0)
        check_count("retriever_retries", self.retriever_retries, at_least=0)
        if self.retriever_url is not None:
            check_url("retriever_url", self.retriever_url)
        if bool(self.retriever_url) != ("http" in self.retriever_kinds):
            raise InputError("--retriever-url and the http retriever each need the other")
        if self.corpus and set(self.retriever_kinds) == {"http"}:
            raise InputError("--corpus has no effect when every search goes to --retriever-url")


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
