"""The options that choose a retriever."""

from dataclasses import dataclass

from rlkern.options import InputError, check_choice, check_count, check_number, option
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
