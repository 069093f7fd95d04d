"""One row of JSON in; a normalised conversation, or the reason why there is none, out."""

from .parser import Parsed, Parser, Tokens

__all__ = ["Parsed", "Parser", "Tokens"]
