"""What a retriever returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self


@dataclass(frozen=True)
class Passage:
    id: str
    title: str
    text: str

    @classmethod
    def from_contents(cls, id: str, contents: str) -> Self:
        """Search-R1's form: a line with the title, usually in quotes, and then the text."""
        title, newline, text = contents.partition("\n")
        if not newline:
            return cls(id, "", contents.strip())
        title = title.strip()
        quoted = len(title) > 1 and title[0] == title[-1] == '"'
        return cls(id, title[1:-1] if quoted else title, text.strip())

    @property
    def contents(self) -> str:
        return f"{self.title}\n{self.text}"


class Retriever(Protocol):
    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        """Up to `k` passages for each query, best first. An outage raises `RunError`."""
