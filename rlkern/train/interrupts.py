"""Lets Ctrl-C and SIGTERM stop a run at once, but never inside an update or a save."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


class Interrupted(KeyboardInterrupt):
    """Raised only where the weights and the optimiser are those of the last finished step."""


class Interrupts:
    """Raises `Interrupted` once for a signal, in the first code that allows it."""

    def __init__(self) -> None:
        self.asked = self.stopping = self.pressed = self.open = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        self.asked = self.stopping = self.pressed = False
        in_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            self.asked = False
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT:
            if self.pressed:
                raise KeyboardInterrupt
            self.pressed = True
            print("Saving the last step. Press Ctrl-C again to stop now.", file=sys.__stderr__)
        self.asked = True
        self._check()

    def _check(self) -> None:
        if self.asked and self.open and not self.stopping:
            self.stopping = True
            raise Interrupted

    @contextmanager
    def _opened(self, open: bool) -> Iterator[None]:
        before, self.open = self.open, open
        try:
            self._check()
            yield
        finally:
            self.open = before
        self._check()

    def allowed(self) -> AbstractContextManager[None]:
        return self._opened(True)

    def held(self) -> AbstractContextManager[None]:
        return self._opened(False)
