"""Runs math-verify in worker processes, so that a deadline holds from any thread."""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from rlkern.rewards.answers.forms import Question

WORKERS = min(8, os.cpu_count() or 1)
_ATTEMPTS = 2
_START_SECONDS = 120.0


class _Worker:
    def __init__(self) -> None:
        # A plain subprocess: multiprocessing would fork CUDA state or import the user's script.
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout
        if (greeting := self._reply(_START_SECONDS)) not in ("ready", ""):
            self.close()
            raise RuntimeError(
                f"the answer checker did not start ({greeting}); install rlkern's `train` extra"
            )

    def _reply(self, timeout: float) -> str:
        """Empty if the worker died, or was killed here for taking too long."""
        deadline = threading.Timer(timeout, self.process.kill)
        deadline.daemon = True
        deadline.start()
        try:
            return self.replies.readline().strip()
        finally:
            deadline.cancel()

    def ask(self, question: Question, timeout: float) -> bool | None:
        try:
            print(json.dumps([*question, timeout]), file=self.requests, flush=True)
        except BrokenPipeError:
            return None
        return json.loads(self._reply(timeout) or "null")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.replies.close()
        with suppress(BrokenPipeError):
            self.requests.close()


class _Pool:
    """Workers start when they are needed, and stay for later calls."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)
        atexit.register(self.close)

    def reset(self) -> None:
        self.idle: list[_Worker] = []
        self.slots = threading.Semaphore(WORKERS)

    def close(self) -> None:
        while self.idle:
            self.idle.pop().close()

    def _take(self) -> _Worker:
        with suppress(IndexError):
            while (worker := self.idle.pop()).process.poll() is not None:
                worker.close()
            return worker
        return _Worker()

    def _ask(self, question: Question, timeout: float) -> bool | None:
        with self.slots:
            for attempt in range(_ATTEMPTS):
                # What stalled one worker may have stalled the idle ones, so a retry gets a new one.
                worker, verdict = _Worker() if attempt else self._take(), None
                try:
                    verdict = worker.ask(question, timeout)
                finally:
                    keep = verdict is not None and len(self.idle) < WORKERS
                    self.idle.append(worker) if keep else worker.close()
                if verdict is not None:
                    return verdict
        return None

    def ask(self, questions: Collection[Question], timeout: float) -> dict[Question, bool | None]:
        """None for a question on which the worker died or ran out of time at every attempt."""
        with ThreadPoolExecutor(WORKERS) as threads:
            verdicts = threads.map(lambda question: self._ask(question, timeout), questions)
            return dict(zip(questions, verdicts, strict=True))


POOL = _Pool()
