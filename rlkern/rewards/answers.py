"""Checks maths answers in worker processes, so that a deadline holds from any thread."""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from numbers import Real
from pathlib import Path

from rlkern.options import InputError, check_number

MAX_CHARACTERS = 1_000_000
_WORKERS = min(8, os.cpu_count() or 1)


class _Worker:
    def __init__(self) -> None:
        # A plain subprocess: multiprocessing would fork CUDA state or import the user's script.
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout
        if (greeting := self.replies.readline().strip()) != "ready":
            self.close()
            raise RuntimeError(
                f"the answer checker did not start ({greeting}); install rlkern's `train` extra"
            )

    def ask(self, completion: str, answer: str, timeout: float) -> bool | None:
        """None if the worker ended itself at the deadline."""
        print(json.dumps([completion, answer, timeout]), file=self.requests, flush=True)
        reply = self.replies.readline()
        return json.loads(reply) if reply else None

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.replies.close()
        with suppress(BrokenPipeError):
            self.requests.close()


class _Pool:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)
        atexit.register(self.close)

    def reset(self) -> None:
        self.idle: list[_Worker] = []
        self.slots = threading.Semaphore(_WORKERS)

    def close(self) -> None:
        while self.idle:
            self.idle.pop().close()

    def _take(self) -> _Worker:
        with suppress(IndexError):
            while (worker := self.idle.pop()).process.poll() is not None:
                worker.close()
            return worker
        return _Worker()

    def check(self, completion: str, answer: str, timeout: float) -> bool:
        with self.slots:
            worker, verdict = self._take(), None
            try:
                verdict = worker.ask(completion, answer, timeout)
            finally:
                worker.close() if verdict is None else self.idle.append(worker)
        return bool(verdict)


_POOL = _Pool()


def math_correct(
    completions: Sequence[str], answers: Sequence[str | float], *, timeout: float = 5.0
) -> list[bool]:
    """Whether each completion's final answer equals its gold answer.

    A gold answer is a number, LaTeX, a word, a solution with a \\boxed answer, or a GSM8K answer
    that ends in `#### n`. A check that takes more than `timeout` seconds counts as wrong.
    """
    check_number("timeout", timeout, above=0, at_most=threading.TIMEOUT_MAX)
    if isinstance(completions, str) or isinstance(answers, str):
        raise TypeError("completions and answers must be lists, not single strings")
    if len(completions) != len(answers):
        raise InputError(f"there are {len(completions)} completions but {len(answers)} answers")
    pairs = []
    for i, (completion, answer) in enumerate(zip(completions, answers, strict=True)):
        if not isinstance(completion, str):
            raise TypeError(f"completions[{i}] must be a string, not {type(completion).__name__}")
        if not isinstance(answer, (str, Real)) or answer != answer or not str(answer).strip():
            raise InputError(f"answers[{i}] must be a number or text, not {answer!r}")
        if max(len(completion), len(str(answer))) > MAX_CHARACTERS:
            raise InputError(f"completions[{i}] or its answer is over {MAX_CHARACTERS} characters")
        if not (gold := str(answer).rpartition("####")[2].strip()):
            raise InputError(f"answers[{i}] has nothing after its ####")
        pairs.append((completion, gold))
    distinct = list(dict.fromkeys(pairs))
    with ThreadPoolExecutor(_WORKERS) as threads:
        results = threads.map(lambda pair: _POOL.check(pair[0], pair[1], timeout), distinct)
        verdicts = dict(zip(distinct, results, strict=True))
    return [verdicts[pair] for pair in pairs]
