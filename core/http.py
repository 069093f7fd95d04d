"""What a failed request says of its cause, and how long to wait before the next."""

import math
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from .errors import DraftcacheError

HUB_LOGIN = "run `hf auth login`, or set HF_TOKEN"
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30.0


def backoff_delays(retries: int) -> Iterator[float]:
    """Seconds that double, with jitter so that requests which failed together come back apart."""
    delay = _FIRST_DELAY
    for _ in range(retries):
        yield delay * random.uniform(0.5, 1)
        delay = min(2 * delay, _LONGEST_DELAY)


def retry_after(headers: Mapping[str, str]) -> float:
    """The header gives seconds or a date. 0 if it gives neither."""
    text = headers.get("Retry-After", "")
    with suppress(ValueError):
        return seconds if math.isfinite(seconds := float(text)) else 0
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(text):
            return mktime_tz(date) - time.time()
    return 0


def http_status(error: BaseException) -> int:
    """0 if no answer came."""
    return int(getattr(_response_of(error), "status_code", 0))


def hub_refusal(name: str, error: BaseException) -> DraftcacheError | None:
    """For a 401 or a 403 that is not about a repository's terms."""
    if (status := http_status(error)) not in (401, 403):
        return None
    said = _response_of(error).headers.get("X-Error-Message", "").rstrip(".")
    cause = f"The hub refused access to {name} (HTTP {status}){f': {said}' if said else ''}."
    if status == 401:
        return DraftcacheError(cause, f"Your token is missing or has expired: {HUB_LOGIN}.")
    return DraftcacheError(
        cause,
        "At https://huggingface.co/settings/tokens, let your token read it: a fine-grained one "
        "needs permission for gated repositories, and for each organisation's. If it has that, "
        "a proxy or a mirror is blocking the request.",
    )


def hub_limit(
    name: str, error: BaseException, kind: type[DraftcacheError] = DraftcacheError
) -> DraftcacheError | None:
    """For a 429 that the client's own waits did not outlast."""
    if http_status(error) != 429:
        return None
    from huggingface_hub import utils

    headers = _response_of(error).headers
    limit = utils.parse_ratelimit_headers(headers)  # type: ignore[attr-defined]
    seconds = limit.reset_in_seconds if limit else retry_after(headers)
    wait = f"{seconds:,.0f} seconds" if seconds > 0 else "a few minutes"
    return kind(
        f"The hub is limiting your requests for {name} (HTTP 429).",
        f"Wait {wait} and run the command again. For a higher limit, {HUB_LOGIN}.",
    )


def _response_of(error: BaseException) -> Any:
    """A failed download hides the hub's answer behind an error about the cache."""
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None)


@contextmanager
def explaining_proxy() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if fault := proxy_error(error):
            raise fault from error
        raise


def proxy_error(
    error: BaseException, kind: type[DraftcacheError] = DraftcacheError
) -> DraftcacheError | None:
    """If the proxy settings are to blame. It doesn't quote them, as they may hold a password."""
    import httpx

    # These errors are too bare to tell. A client with no other setting fails only on the proxy.
    if not isinstance(error, ImportError | ValueError | httpx.InvalidURL):
        return None
    proxy = "The proxy in ALL_PROXY, HTTPS_PROXY or HTTP_PROXY"
    try:
        httpx.Client().close()
    except ImportError:
        return kind(
            f"{proxy} is a SOCKS proxy, which needs the package socksio.",
            "Run `pip install socksio`, or unset the variable.",
        )
    except (ValueError, httpx.InvalidURL):
        return kind(
            f"{proxy} has an address that can't be used.",
            "Give one like http://HOST:PORT or socks5://HOST:PORT, or unset the variable.",
        )
    return None
