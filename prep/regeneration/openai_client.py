"""One chat-completion request to an OpenAI-compatible server, tried until it is settled."""

import threading
import time
from typing import Any

import httpx
import msgspec

from ...core.console import format_seconds, note
from ...core.endpoint import Endpoint
from ...core.errors import DraftcacheError
from ...core.http import backoff_delays, retry_after
from ...core.remote import without_secrets
from ..options import RegenerateOptions
from ..rows import Rejection
from .transient import CONNECTION_FAILED, SERVER_ERROR, TIMED_OUT, UNREADABLE_REPLY, is_transient

_ROUTE = "/chat/completions"
_TRANSIENT_STATUSES = (408, 409, 425, 429)
_NOTABLE_PAUSE, _LONGEST_PAUSE = 10.0, 3600.0

RERUN = "run the same command again; the answers so far are kept."


class Choice(msgspec.Struct):
    message: dict[str, Any]
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: list[Choice]


class Stopped(Exception):
    """The run has ended, so this request is not wanted any more."""


class Client:
    """Threads share it. What would fail for any row is raised; the rest is a `Rejection`."""

    def __init__(self, endpoint: str, options: RegenerateOptions) -> None:
        self._endpoint, self._options = Endpoint(endpoint, options.api_key_env), options
        self._url = _route(self._endpoint.url)
        self.address = without_secrets(str(self._url))
        self._http = self._endpoint.client(options.timeout)
        self._stopped = threading.Event()
        self._pausing = threading.Lock()
        self._paused_until = 0.0
        self._has_replied = False

    def ask(self, body: dict[str, Any]) -> Choice | Rejection:
        delays = backoff_delays(self._options.retries)
        while True:
            self._wait_out_pause()
            reply = self._try(body)
            if isinstance(reply, Choice) or not is_transient(reply):
                return reply
            if (delay := next(delays, None)) is None:
                return reply
            self._stopped.wait(delay)

    def close(self) -> None:
        self._stopped.set()
        self._http.close()

    def _try(self, body: dict[str, Any]) -> Choice | Rejection:
        try:
            response = self._http.post(self._url, json=body)
        except httpx.RequestError as error:
            return self._no_response(error)
        self._has_replied = True
        if response.is_success:
            return _first_choice(response)
        status = response.status_code
        said = self._endpoint.refusal(response)
        if status in _TRANSIENT_STATUSES or response.is_server_error:
            self._pause(retry_after(response.headers))
            return Rejection(SERVER_ERROR, said)
        if remedy := self._remedy(response):
            raise DraftcacheError(f"{self.address} answered {said}", remedy)
        return Rejection("refused by the server", said)

    def _no_response(self, error: httpx.RequestError) -> Rejection:
        said = self._endpoint.quoted(str(error) or type(error).__name__)
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) and not self._has_replied:
            raise DraftcacheError(
                f"Could not connect to {self.address}: {said}",
                f"Check --endpoint and that the server has finished starting, then {RERUN}",
            )
        if isinstance(error, httpx.TimeoutException):
            detail = f"No answer came within the --timeout of {self._options.timeout:g} seconds."
            return Rejection(TIMED_OUT, detail)
        return Rejection(CONNECTION_FAILED, said)

    def _remedy(self, response: httpx.Response) -> str | None:
        """For a refusal that is not the row's fault."""
        status = response.status_code
        if status in (401, 402, 403, 407):
            return f"{self._endpoint.key_remedy()}, then {RERUN}"
        if status in (404, 405) or response.is_redirect:
            return "Check --endpoint, which usually ends in /v1, and that it serves this --model."
        if "--enable-auto-tool-choice" in response.text:
            return f"Some rows have tools. Restart the server with those flags, then {RERUN}"
        return None

    def _pause(self, seconds: float) -> None:
        """Retry-After speaks for the whole server, so it holds back every thread."""
        if seconds > _LONGEST_PAUSE:
            raise DraftcacheError(
                f"{self.address} asks for no requests for {format_seconds(seconds)}.",
                f"After that, {RERUN}",
            )
        with self._pausing:
            now = time.monotonic()
            if seconds >= _NOTABLE_PAUSE and now >= self._paused_until:
                note(f"Waiting {format_seconds(seconds)}, as the server asks.")
            self._paused_until = max(self._paused_until, now + seconds)

    def _wait_out_pause(self) -> None:
        while not self._stopped.is_set() and (left := self._paused_until - time.monotonic()) > 0:
            self._stopped.wait(left)
        if self._stopped.is_set():
            raise Stopped


def _route(url: httpx.URL) -> httpx.URL:
    base = url.path.rstrip("/").removesuffix(_ROUTE) if url.path != "/" else "/v1"
    return url.copy_with(path=base + _ROUTE)


def _first_choice(response: httpx.Response) -> Choice | Rejection:
    try:
        choice = msgspec.json.decode(response.content, type=_Completion).choices[0]
    except (ValueError, IndexError, RecursionError) as error:
        detail = f"The reply is not a chat completion: {error}."
        return Rejection(UNREADABLE_REPLY, detail)
    if choice.finish_reason in ("abort", "error"):
        return Rejection(SERVER_ERROR, "The server gave the answer up half-way.")
    return choice
