"""The text of --where, made safe for polars, and with nested fields as columns of their own."""

import re

import polars as pl

from ...core.errors import UsageError

Path = tuple[str | int, ...]
"""A column, and the steps into it. As in SQL, a list's items count from 1."""

MAX_WORDS = 256  # A longer chain can overflow polars' stack, which ends the process.
POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)

_TEXT = r"'(?:[^']|'')*+'"
_NAME = r'[^\W\d]\w*|"(?:[^"]|"")++"|`[^`]++`'
_STEP = re.compile(rf"\.({_NAME})|\[(\d{{1,9}}|{_TEXT})\]|\s*->>?\s*({_TEXT})")
_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<literal>{_TEXT}|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
      | (?P<name>{_NAME})
      | (?P<operator>(?:(?!--|/\*|//)[-+*/%<>=!~|&^:])+|[(),\[\]])
    )""",
    re.VERBOSE,
)
# polars opens the files that a subquery names as soon as it parses one, so it must never see one.
_QUERY = re.compile(r"\bselect\b|\( (?:from|with)\b|\bread_\w+ \(")
_CHANGING = re.compile(
    r"\b(?:rand|random|now|today|\w*uuid\w*) \(|\b(?:current_|local)(?:date|time)"
)
_TAKEN_FOR_KEYWORDS = {"user", "values", "table"}
_NULL_TESTS = {"null", "coalesce", "ifnull"}
_EXAMPLE = "Write a condition on a row's own columns, such as \"score >= 8 AND lang = 'en'\"."


class Condition:
    def __init__(self, text: str) -> None:
        tokens, nested = _tokens(text)
        if sum(token != "," and not re.match(r"['\d]", token) for token in tokens) > MAX_WORDS:
            raise UsageError(
                f"--where has over {MAX_WORDS} names and operators.",
                "Put alternatives in a list, as in lang IN ('en', 'de').",
            )
        words = " ".join("?" if token[0] in "'\"" else token.lower() for token in tokens)
        if _QUERY.search(words):
            raise UsageError("--where can't hold a query, or read a file.", _EXAMPLE)
        if _CHANGING.search(words):
            raise UsageError(
                "--where can't depend on chance or on the clock.",
                "Write the date out, or sample with --seed and --limit.",
            )
        try:
            self.expression = pl.sql_expr(" ".join(tokens))
        except POLARS_ERRORS as error:
            raise UsageError(f"--where can't be read: {first_line(error)}.", _EXAMPLE) from error
        about = self.expression.meta
        self.paths = {name: nested.get(name, (name,)) for name in about.root_names()}
        if not self.paths or about.has_multiple_outputs():
            raise UsageError("--where names no column.", _EXAMPLE)
        self.expects_nulls = not _NULL_TESTS.isdisjoint(words.split())

    def holds_in(self, frame: pl.DataFrame) -> list[bool | None]:
        """Raises polars' errors where the frame's types or values don't suit it."""
        found = frame.select(self.expression).to_series()
        if not self.expression.meta.is_row_separable(schema=frame.schema):
            raise pl.exceptions.SchemaError("It can't compare rows with one another")
        if found.dtype not in (pl.Boolean, pl.Null):
            raise pl.exceptions.SchemaError(f"It gives {found.dtype}, not true or false")
        if len(found) != len(frame):
            raise pl.exceptions.SchemaError("It must give one answer for each row")
        return found.to_list()


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(". ")


def _tokens(text: str) -> tuple[list[str], dict[str, Path]]:
    """Within parentheses, which make a stray last word an error and not an alias."""
    tokens, nested, at, text = ["("], {}, 0, text.rstrip()
    while at < len(text):
        if not (token := _TOKEN.match(text, at)):
            raise UsageError(f"--where can't be read from here on: {text[at:].strip()}", _EXAMPLE)
        at, word = token.end(), token[0].lstrip()
        if token["name"] and word.lower() != "array":
            path: Path = (_unquoted(word),)
            while step := _STEP.match(text, at):
                at, inner = step.end(), step[step.lastindex or 0]
                path += (int(inner) if inner.isdecimal() else _unquoted(inner),)
            if path != (word,) or word.lower() in _TAKEN_FOR_KEYWORDS:
                name = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in path)[1:]
                nested[name], word = path, '"{}"'.format(name.replace('"', '""'))
        tokens.append(word)
    return [*tokens, ")"], nested


def _unquoted(word: str) -> str:
    quote = word[0]
    return word[1:-1].replace(quote * 2, quote) if quote in "'\"`" else word
