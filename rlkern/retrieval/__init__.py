"""Search over a corpus or through a server."""

from rlkern.retrieval.config import RetrievalConfig
from rlkern.retrieval.passage import Passage, Retriever

__all__ = ["Passage", "RetrievalConfig", "Retriever"]
