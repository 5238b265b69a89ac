"""What a run shows while it trains, and the clock of its phases."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text


class Screen:
    """The first rank's console. Users' and models' text is shown as it is, never as markup."""

    def __init__(self, *, quiet: bool) -> None:
        self.console = Console(quiet=quiet, markup=False, highlight=False, emoji=False)

    def say(self, text: str) -> None:
        self.console.print(_printable(text), soft_wrap=True)

    def facts(self, facts: Mapping[str, object]) -> None:
        for name, value in facts.items():
            self.say(f"{name:<10}{value}")

    def marked(self, pieces: Iterable[tuple[str, bool]]) -> None:
        """Text in which the trained pieces stand between ⟦ and ⟧, and in colour."""
        text = Text()
        for piece, trained in pieces:
            piece = _printable(piece)
            text.append(f"⟦{piece}⟧" if trained else piece, "green" if trained else None)
        self.console.print(text, soft_wrap=True)

    @contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
        """Yields `advance(count, note="")`. Each note is also a line, with the time left."""
        start, count = time.monotonic(), done
        columns = (TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn())
        left_column = TextColumn("{task.description}")
        live = {"console": self.console, "transient": True, "refresh_per_second": 2}
        hidden = not (self.console.is_terminal or self.console.is_jupyter)
        with Progress(*columns, left_column, disable=hidden, **live) as bar:  # type: ignore[arg-type]
            task = bar.add_task("", total=total, completed=done)

            def advance(more: int, note: str = "") -> None:
                nonlocal count
                count += more
                pace = (time.monotonic() - start) / max(1, count - done)
                left = f"{timedelta(seconds=round(pace * (total - count)))} left"
                bar.update(task, completed=count, description=left)
                if note:
                    self.say(f"{title} {count}/{total}  {note}  {left}")

            yield advance


def _printable(text: str) -> str:
    """An escape character would be a command to the terminal."""
    return text.replace("\x1b", "\\x1b")


class Clock:
    """Divides the time among phases, such as sampling and training."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._seconds: dict[str, float] = defaultdict(float)
        self._phase, self._since = "other", time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Counts the time inside towards `name`, and not towards the phase around it."""
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, name: str) -> str:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        now, before = time.perf_counter(), self._phase
        self._seconds[before] += now - self._since
        self._phase, self._since = name, now
        return before

    def lap(self) -> dict[str, float]:
        """The seconds of each phase since the last call."""
        self._switch(self._phase)
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds
