"""Lets a step finish before Ctrl-C or SIGTERM stops a run."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred() -> Iterator[threading.Event]:
    """The first signal sets the event. A second Ctrl-C stops at once."""
    asked, pressed = threading.Event(), threading.Event()

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT:
            if pressed.is_set():
                raise KeyboardInterrupt
            pressed.set()
        asked.set()
        print("Stopping after this step. Press Ctrl-C again to stop now.", file=sys.__stderr__)

    in_main = threading.current_thread() is threading.main_thread()
    before = {own: signal.signal(own, note) for own in (signal.SIGINT, signal.SIGTERM) if in_main}
    try:
        yield asked
    finally:
        for own, handler in before.items():
            signal.signal(own, handler)
