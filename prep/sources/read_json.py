"""Cuts JSON text into rows without parsing them, so that a broken row harms no other.

It takes JSON Lines, one array of rows, and pretty-printed values one after another. A streaming
parser would not do: it has to give up on the whole file at the first bad byte.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec

from ..parsing.values import fold
from ..rows import BROKEN_JSON, MAX_NESTING, MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, Rejection

_CHUNK = 2**20
_STRING_BODY = rb'(?:\\.|[^"\\\n]++)*+'
_IN_STRING = re.compile(_STRING_BODY)
_UP_TO_BRACKET = re.compile(rb'(?:"%s"|[^"\[\]{}]++)*+' % _STRING_BODY)
_SCALAR = re.compile(rb'"%s"|[^\s,\]]++' % _STRING_BODY)
_BETWEEN_ROWS = re.compile(rb"(?:[\s,\x1a\x1e]|\xef\xbb\xbf)*+")
_AFTER_ROW = re.compile(rb"(?:[ \t\r,\x1a]|\xef\xbb\xbf)*+(?:[\n\[{]|\Z)")
_LINE_BREAK = re.compile(rb"\n\s*")
_OPENS_BLOCK = re.compile(rb"[\[{,]\s*\n([ \t]+)\S")
_OPENS_FLAT_BLOCK = re.compile(rb'(?:\[\r?\n)?\{\r?\n"[^"\n]*" ?:')
_COMMENTS_ABOVE_ARRAY = re.compile(rb"(?>(?://|#)[^\n]*\s*|/\*.*?\*/\s*)++(?=\[)", re.DOTALL)
_CLOSERS = {b"[": b"]", b"{": b"}"}
_skim = msgspec.json.Decoder(msgspec.Raw).decode


def json_rows(
    read: Callable[[int], bytes], *, skips_comments: bool = True
) -> Iterator[tuple[int, bytes | Rejection]]:
    """Each row of UTF-8 text, with the line that it starts on."""
    text = _Text(read)
    text.skip_to_row()
    if skips_comments and (comments := _COMMENTS_ABOVE_ARRAY.match(text.peek(0, _CHUNK))):
        text.advance(comments.end())
    in_array = text.opens_array_of_rows()
    text.advance(int(in_array))
    while text.skip_to_row():
        if in_array and text.peek() == b"]":
            text.advance(1)
            in_array = bool(text.skip_to_row()) and text.opens_array_of_rows()
            text.advance(int(in_array))
        else:
            yield text.line, text.take_element() if in_array else text.take_row()
    if in_array and not text.gave_up_at_end:
        yield text.line, Rejection(BROKEN_JSON, "The file ends before its array does.")


class _Text:
    """A window on the text. Offsets count from its start, which moves on as rows are taken."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._buffer, self._start = b"", 0
        self._indent = 0
        self._mid_line = False
        self.line = 1
        self.gave_up_at_end = False

    def peek(self, offset: int = 0, size: int = 1) -> bytes:
        return self._buffer[self._start + offset : self._start + offset + size]

    def advance(self, size: int) -> None:
        self.line += self._buffer.count(b"\n", self._start, self._start + size)
        self._start += size

    def skip_to_row(self) -> bytes:
        """Returns the row's first byte, or none at the end."""
        if self._held() > _CHUNK // 16 and self._buffer.startswith(b"\n{", self._start):
            self._start += 1  # As between most rows.
            self.line += 1
            self._indent, self._mid_line = 0, False
            return b"{"
        while True:
            more = self._held() < _CHUNK // 16 and self._read_more()
            gap = self.peek(0, self._match(_BETWEEN_ROWS, 0))
            if b"\n" in gap:
                self._indent, self._mid_line = len(gap.rpartition(b"\n")[2]), False
            self.advance(len(gap))
            if self._held() >= _CHUNK // 16 or not (more or self._read_more()):
                return self.peek()

    def opens_array_of_rows(self) -> bool:
        """As against a row that is a list: one of messages, or any on a line above other rows."""
        if self.peek() != b"[" or _opens_with_message(self.peek(1, _CHUNK)):
            return False
        first, second, third, *_ = (*_LINE_BREAK.split(self.peek(0, _CHUNK), 2), b"", b"")
        if second and _is_json(first):
            return b'"messages"' in first or b'"conversations"' in first
        return not _is_json(second) or third.startswith((b"]", b","))

    def take_row(self) -> bytes | Rejection:
        if self._mid_line and self.peek() in _CLOSERS:  # Rows were written without line feeds.
            return self._take_bracketed(in_array=False)
        size = self._line_size()
        if size > MAX_ROW_BYTES:
            self._skip_line()
            return TOO_LARGE
        line = self.peek(0, size)
        if _is_json(line) or self.peek() not in _CLOSERS:
            self._start += size
            return line
        return self._take_bracketed(in_array=False)

    def take_element(self) -> bytes | Rejection:
        if self.peek() in _CLOSERS:
            return self._take_bracketed(in_array=True)
        return self._take(self._match(_SCALAR, 0))

    def _take(self, size: int) -> bytes:
        row = self.peek(0, size)
        self.advance(size)
        return row

    def _take_bracketed(self, *, in_array: bool) -> bytes | Rejection:
        """Follow the brackets to the value's end, giving up where they stop making sense."""
        closers: list[bytes] = []
        end, before, oversize = 0, b"", False
        while True:
            stop = self._match(_UP_TO_BRACKET, end)
            before = self.peek(end, stop - end).rstrip()[-1:] or before
            mark, end = self.peek(stop), stop + 1
            if mark in _CLOSERS:
                if closers and before not in (b":" if closers[-1] == b"}" else b"[,"):
                    return self._skip_broken_row()
                closers.append(_CLOSERS[mark])
                if len(closers) > MAX_NESTING and not in_array:
                    self._skip_broken_row()
                    return TOO_DEEP
            elif mark in (b'"', b""):  # A string is left open, or the window ends here.
                string_end = self._match(_IN_STRING, end) if mark else stop
                if self._held() > string_end + 1:
                    return self._skip_broken_row()
                end = stop
                if string_end > MAX_ROW_BYTES:
                    self.advance(string_end)
                    self._buffer, self._start = mark + self.peek(0, 1), 0
                    end, oversize = 0, True
                if not self._read_more():
                    return self._skip_broken_row()
                continue
            elif mark != closers.pop():
                return self._skip_broken_row()
            elif not closers:
                break
            before = mark
        if not in_array and not _AFTER_ROW.match(self._buffer, self._start + end):
            return self._skip_broken_row()
        row, self._mid_line = self._take(end), True
        return TOO_LARGE if oversize or end > MAX_ROW_BYTES else row

    def _skip_broken_row(self) -> Rejection:
        """Go on at the next line, or after the block of a pretty-printed row."""
        first_line = self.line
        line_end = max(len(self.peek(0, min(self._line_size(), _CHUNK)).rstrip()) - 1, 0)
        block = _OPENS_BLOCK.match(self._buffer, self._start + line_end)
        if block and len(block[1]) > self._indent:
            size = self._skip_indented_block()
        elif opening := self.peek(0, self._match(_OPENS_FLAT_BLOCK, 0)):
            size = self._skip_flat_block(opening)
        else:
            size = self._skip_line()
        self.gave_up_at_end = not self.skip_to_row()
        return Rejection(
            BROKEN_JSON,
            f"The quotes or brackets don't pair up in the {size:,} bytes from line {first_line}.",
        )

    def _skip_indented_block(self) -> int:
        """Up to the next row that lines up. Jackson opens it on the line that closes this one."""
        next_row = re.compile(rb"[ \t]{0,%d}(?:[\]}][\]} ]*, *)?[\[{]" % self._indent)
        size = self._skip_line()
        while self._line_size() + self._held():
            if end := self._match(next_row, 0):
                self.advance(end - 1)
                break
            size += self._skip_line()
        return size

    def _skip_flat_block(self, opening: bytes) -> int:
        """With no indent to go by, count the brackets at the ends of lines, where no text is.

        In case one is missing, stop too where a row opens as this one did.
        """
        size, depth = self._skip_line(), 1
        while depth and (length := self._line_size()) + self._held():
            if self.peek(0, len(opening)) == opening:
                break
            line = self.peek(0, length).strip()
            depth += line.endswith((b"[", b"{")) - line.startswith((b"]", b"}"))
            size += self._skip_line()
        return size

    def _line_size(self) -> int:
        """Without its line feed, and counted no further than the limit on a row."""
        while (end := self._buffer.find(b"\n", self._start)) < 0:
            if self._held() > MAX_ROW_BYTES or not self._read_more():
                return self._held()
        return end - self._start

    def _skip_line(self) -> int:
        skipped = 0
        while size := self._line_size():
            self._start += size
            skipped += size
        self.advance(len(self.peek()))
        return skipped

    def _match(self, pattern: re.Pattern[bytes], offset: int) -> int:
        match = pattern.match(self._buffer, self._start + offset)
        return match.end() - self._start if match else offset

    def _held(self) -> int:
        return len(self._buffer) - self._start

    def _read_more(self) -> bool:
        more = self._read(max(_CHUNK, self._held()))
        if more:
            self._buffer, self._start = self._buffer[self._start :] + more, 0
        return bool(more)


def _is_json(line: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        _skim(line)
        return True
    return False


def _opens_with_message(text: bytes) -> bool:
    """This decides a file's row numbers, so it must not follow what the parser learns."""
    with suppress(ValueError, RecursionError):
        value, _ = json.JSONDecoder().raw_decode(text.decode(errors="replace").lstrip())
        names = set(map(fold, value)) if isinstance(value, dict) else set()
        return bool(
            names & {"role", "from", "speaker"}
            and names & {"content", "value", "text", "tool_calls"}
            and not names & {"messages", "conversations", "conversation"}
        )
    return False
