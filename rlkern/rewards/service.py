"""Calls that may fail for a while, such as to a retrieval server or a judge."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import httpx
from pydantic import ValidationError
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from rlkern.options import InputError, RunError

T = TypeVar("T")
_BUSY = (408, 429)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code in _BUSY
    return isinstance(error, Exception)


def _cause(error: Exception) -> str:
    """Never quotes a reply's body, since a server may echo the request's key."""
    if isinstance(error, httpx.HTTPStatusError):
        return f"HTTP {error.response.status_code}"
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, ('reply', *first['loc'])))}: {first['msg']}"
    return f"{type(error).__name__}: {error}"


def retried(call: Callable[[], T], name: str, retries: int) -> T:
    """Waits 1, 2, 4, ... seconds between attempts, and raises `RunError` after the last."""
    attempts = Retrying(
        sleep=time.sleep,
        stop=stop_after_attempt(retries + 1),
        wait=wait_exponential(max=30),
        retry=retry_if_exception(_may_pass),
        reraise=True,
    )
    try:
        return attempts(call)
    except Exception as error:
        attempt = attempts.statistics["attempt_number"]
        raise RunError(f"{name} failed on attempt {attempt} ({_cause(error)})") from error


def check_url(name: str, url: str) -> None:
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InputError(f"{name} is not a URL: {error}") from None
    if parts.userinfo or parts.query:
        raise InputError(f"{name} is saved with the run, so it may hold no password and no query")
    if parts.scheme not in ("http", "https") or not parts.host:
        raise InputError(f"{name} must start with http:// or https:// and a host, not {url!r}")


@dataclass(frozen=True)
class Endpoint:
    name: str
    url: str  # with or without `route` at its end
    route: str
    timeout: float
    retries: int
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def post(self, body: Mapping[str, Any], read: Callable[[bytes], T]) -> T:
        """`read` raises on a reply that it cannot use, which counts as a failed attempt."""
        url = self.url.rstrip("/").removesuffix(self.route) + self.route

        def attempt() -> T:
            reply = httpx.post(url, json=body, headers=self.headers, timeout=self.timeout)
            return read(reply.raise_for_status().content)

        return retried(attempt, f"the {self.name} at {url}", self.retries)
