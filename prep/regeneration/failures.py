"""Why a prompt got no answer."""

import msgspec

SERVER_ERROR = "server error"
TIMED_OUT = "timed out"
CONNECTION_FAILED = "connection failed"
UNREADABLE_REPLY = "unreadable reply"
OUT_OF_MEMORY = "out of memory"

TRANSIENT_REASONS = (SERVER_ERROR, TIMED_OUT, CONNECTION_FAILED, UNREADABLE_REPLY, OUT_OF_MEMORY)


class Failure(msgspec.Struct, frozen=True):
    reason: str
    """A few fixed words, to count by."""
    detail: str

    @property
    def transient(self) -> bool:
        """Whether the same request may work another time."""
        return self.reason in TRANSIENT_REASONS
