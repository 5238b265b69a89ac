"""Calls that may fail for a while, such as to a retrieval server or a judge."""

import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx
from pydantic import ValidationError
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from rlkern.options import InputError, RunError

T = TypeVar("T")
_BUSY = (408, 429)
_BAD_REQUEST = (400, 422)
_LONGEST_WAIT = 300.0  # seconds, whatever a server asks for
_HIDDEN = "***"
_PUBLIC_SEGMENTS = ("", "api", "chat", "completions", "openai", "retrieve", "v1", "v1beta", "v2")


def redacted(url: str) -> str:
    """`url` with `***` for its user part, its query and all of its path but names such as `v1`."""
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:
        return _HIDDEN
    # After a password with a slash in it, what parses as the host is the user's name.
    if not (parts.scheme and parts.host) or url.count("@") > parts.userinfo.count(b"%40") + bool(
        parts.userinfo
    ):
        return _HIDDEN
    path = parts.raw_path.partition(b"?")[0].decode()
    segments = [name if name in _PUBLIC_SEGMENTS else _HIDDEN for name in path.split("/")]
    user, query = f"{_HIDDEN}@" * bool(parts.userinfo), f"?{_HIDDEN}" * bool(parts.query)
    shown = "/".join(segments) if path != "/" or url.endswith("/") else ""
    return f"{parts.scheme}://{user}{parts.netloc.decode()}{shown}{query}"


def check_url(name: str, url: str) -> None:
    if _HIDDEN in url:
        raise InputError(f"{name} was saved without its secret parts; give it again in full")
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:  # its message quotes the part that it could not read
        raise InputError(f"{name} is not a URL") from None
    if parts.scheme not in ("http", "https") or not parts.host:
        raise InputError(f"{name} must start with http:// or https:// and a host")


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


def _pause(state: RetryCallState) -> float:
    """1, 2, 4, ... seconds, or longer if the server's `Retry-After` asks for it."""
    error, asked = state.outcome and state.outcome.exception(), 0.0
    if isinstance(error, httpx.HTTPStatusError):
        header = error.response.headers.get("Retry-After", "")
        with suppress(ValueError):
            is_seconds = header[:1].isdigit()
            asked = (
                float(header)
                if is_seconds
                else parsedate_to_datetime(header).timestamp() - time.time()
            )
    return max(min(2 ** (state.attempt_number - 1), 30), min(asked, _LONGEST_WAIT))


def retried(call: Callable[[], T], name: str, retries: int) -> T:
    """Pauses between attempts, and raises `RunError` after the last."""
    attempts = Retrying(
        sleep=time.sleep,
        stop=stop_after_attempt(retries + 1),
        wait=_pause,
        retry=retry_if_exception(_may_pass),
        reraise=True,
    )
    try:
        return attempts(call)
    except Exception as error:
        attempt = attempts.statistics["attempt_number"]
        # A traceback would show these errors' own messages, which quote the URL or the reply.
        cause = None if isinstance(error, (httpx.HTTPError, ValidationError)) else error
        raise RunError(f"{name} failed on attempt {attempt} ({_cause(error)})") from cause


@dataclass(frozen=True)
class Endpoint:
    """One route of a JSON server. No error or repr shows a secret from its URL or headers."""

    name: str
    url: str = field(repr=False)  # with or without `route` at the end of its path
    route: str
    timeout: float  # for a whole attempt
    retries: int
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    _refused: set[str] = field(default_factory=set, init=False)

    def post(
        self, body: Mapping[str, Any], read: Callable[[bytes], T], *, optional: Collection[str] = ()
    ) -> T:
        """`read` raises on a reply that it cannot use, which counts as a failed attempt.

        An `optional` field of `body` that the server refuses by name is left out from then on.
        """
        base, mark, query = self.url.partition("#")[0].partition("?")
        url = base.rstrip("/").removesuffix(self.route) + self.route + mark + query

        def attempt() -> T:
            sent = {key: value for key, value in body.items() if key not in self._refused}
            reply = self._send(url, sent)
            if reply.status_code in _BAD_REQUEST and (
                named := [key for key in optional if key in sent and key in reply.text]
            ):
                self._refused.update(named)
                return attempt()
            return read(reply.raise_for_status().content)

        return retried(attempt, f"the {self.name} at {redacted(url)}", self.retries)

    def _send(self, url: str, body: Mapping[str, Any]) -> httpx.Response:
        """httpx times each read alone, so a reply that trickles in would never time out."""
        reply: Future[httpx.Response] = Future()

        def send() -> None:
            try:
                reply.set_result(client.post(url, json=body, headers=self.headers))
            except Exception as error:
                reply.set_exception(error)

        with httpx.Client(timeout=self.timeout) as client:  # closing it ends a late thread
            threading.Thread(target=send, daemon=True).start()
            if not wait([reply], self.timeout).done:
                raise TimeoutError(f"no whole reply in {self.timeout:g} s")
        return reply.result()
