"""Calls a user's rewards, tools and environments, which may be async, exit or change folder."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import chdir, contextmanager
from functools import cache, partial
from inspect import isawaitable
from typing import Any

from rlkern.options import RunError


def name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


@contextmanager
def user_code(what: str) -> Iterator[None]:
    """An exit in here is a failure like any other, and the working folder is put back."""
    try:
        with chdir(os.getcwd()):
            yield
    except SystemExit as error:
        raise RunError(f"{what} called sys.exit({error.code!r})") from error


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since clients bind to it; in a thread, since a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rlkern-async", daemon=True).start()
    return loop


def results(values: Sequence[Any]) -> list[Any]:
    """`values`, once the awaitable ones have run, all at the same time."""

    async def outcome(value: Awaitable[Any]) -> tuple[Any, BaseException | None]:
        try:
            return await value, None
        except (Exception, SystemExit) as error:  # an exit would otherwise stop the loop
            return None, error

    async def outcomes() -> list[tuple[Any, BaseException | None]]:
        return await asyncio.gather(*(outcome(values[i]) for i in waiting))

    done = list(values)
    if waiting := [i for i, value in enumerate(values) if isawaitable(value)]:
        future = asyncio.run_coroutine_threadsafe(outcomes(), _loop())
        try:
            for i, (result, error) in zip(waiting, future.result(), strict=True):
                if error:
                    raise error
                done[i] = result
        finally:
            future.cancel()
    return done
