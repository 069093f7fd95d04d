"""`select`: any chat data in, one file of normalised conversations out."""

from .stream import Selection, open_selection

__all__ = ["Selection", "open_selection"]
