"""Retrievers over a corpus in memory."""

import random
from collections.abc import Sequence

import bm25s
import numpy as np

from rlkern.options import InputError
from rlkern.retrieval.passage import Passage
from rlkern.rewards.embeddings import Embedder


def _words(texts: Sequence[str]) -> list[list[str]]:
    # The library's own pattern drops words of one character, such as the 2 of "World War 2".
    return bm25s.tokenize(list(texts), token_pattern=r"\w+", return_ids=False, show_progress=False)


class BM25Retriever:
    """Returns only passages that share a word with the query. Ties go to the earlier passage."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        words = _words([passage.contents for passage in passages])
        if not any(words):
            raise InputError("the corpus has no word to search by")
        self.passages, self.index = passages, bm25s.BM25()
        self.index.index(words, show_progress=False)

    def _best(self, words: list[str], k: int) -> list[Passage]:
        scores = self.index.get_scores_from_ids(self.index.get_tokens_ids(words))
        hits = np.flatnonzero(scores > 0)
        return [self.passages[i] for i in hits[np.argsort(-scores[hits], kind="stable")[:k]]]

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        return [self._best(words, k) for words in _words(queries)]


class DenseRetriever:
    """Exact inner-product search, with the prefixes that E5 was trained on."""

    def __init__(self, passages: Sequence[Passage], embed: Embedder) -> None:
        import faiss  # an extra of its own

        vectors = embed([f"passage: {passage.contents}" for passage in passages]).numpy()
        self.passages, self.embed, self.index = passages, embed, faiss.IndexFlatIP(vectors.shape[1])
        self.index.add(vectors)

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        if not queries:
            return []
        vectors = self.embed([f"query: {query}" for query in queries]).numpy()
        _, rows = self.index.search(vectors, min(k, len(self.passages)))
        return [[self.passages[i] for i in row] for row in rows]


class RandomRetriever:
    """The study's control. It keeps no state, so a resumed run and every rank draw alike."""

    def __init__(self, passages: Sequence[Passage], seed: int) -> None:
        self.passages, self.seed = passages, seed

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        count = min(k, len(self.passages))
        return [
            random.Random(f"{self.seed} {query}").sample(self.passages, count) for query in queries
        ]
