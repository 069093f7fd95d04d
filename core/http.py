"""What a failed request says of its cause, whichever HTTP library made it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .errors import DraftcacheError

# By the message, because httpx raises a bare ImportError or ValueError.
_PROXY_FAULT = re.compile("Using SOCKS proxy|Unknown scheme for proxy")


def response_of(error: BaseException) -> Any:
    """A failed download hides the hub's answer behind an error about the cache."""
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None)


def http_status(error: BaseException) -> int:
    """0 if no answer came."""
    return int(getattr(response_of(error), "status_code", 0))


def is_proxy_fault(error: BaseException) -> bool:
    return bool(_PROXY_FAULT.match(str(error)))


@contextmanager
def explaining_proxy() -> Iterator[None]:
    try:
        yield
    except (ImportError, ValueError) as error:
        if is_proxy_fault(error):
            raise proxy_error(error) from error
        raise


def proxy_error(
    error: BaseException, kind: type[DraftcacheError] = DraftcacheError
) -> DraftcacheError:
    """It doesn't quote the address, which may hold a password."""
    proxy = "The proxy in ALL_PROXY, HTTPS_PROXY or HTTP_PROXY"
    if isinstance(error, ImportError):
        return kind(
            f"{proxy} is a SOCKS proxy, which needs the package socksio.",
            "Run `pip install socksio`, or unset the variable.",
        )
    return kind(
        f"{proxy} has an address that can't be used.",
        "Give one like http://HOST:PORT or socks5://HOST:PORT, or unset the variable.",
    )
