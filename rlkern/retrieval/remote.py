"""A client for Search-R1's `/retrieve` protocol."""

from collections.abc import Sequence

from pydantic import BaseModel

from rlkern.retrieval.passage import Passage
from rlkern.rewards.service import Endpoint


class _Document(BaseModel):
    id: str | int = ""
    contents: str


class _Hit(BaseModel):
    document: _Document


class _Reply(BaseModel):
    result: list[list[_Hit]]


class HTTPRetriever:
    def __init__(self, url: str, timeout: float, retries: int) -> None:
        self.endpoint = Endpoint("retriever", url, "/retrieve", timeout, retries)

    def probed(self) -> "HTTPRetriever":
        """Sends one query now, so that a server that is down stops a run before it starts."""
        self.search(["What is the capital of France?"], 1)
        return self

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        def read(reply: bytes) -> list[list[Passage]]:
            result = _Reply.model_validate_json(reply).result
            if len(result) != len(queries):
                raise ValueError(f"{len(result)} results for {len(queries)} queries")
            return [
                [Passage.from_contents(str(h.document.id), h.document.contents) for h in hits[:k]]
                for hits in result
            ]

        body = {"queries": list(queries), "topk": k, "return_scores": True}
        return self.endpoint.post(body, read) if queries else []
