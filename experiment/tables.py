"""A table of the file, read into the stages' own classes of options."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..core.errors import DraftcacheError, UsageError
from ..core.options import Options, flag_of
from ..core.store import expanded
from ..prep.sources.hub_client import Unreachable

Chosen = TypeVar("Chosen", bound=Options)

_PATHS = ("mapping", "exclude", "chat_template", "config", "reuse", "held_out_cache", "cache")


class Table:
    def __init__(
        self,
        file: Path,
        label: str,
        given: object,
        kinds: Sequence[type[Options]],
        *,
        also: Collection[str] = (),
        without: Mapping[str, str] = {},
    ) -> None:
        """Its keys are the fields of `kinds`, and `also`. `without` has remedies for the rest."""
        self.file, self.label = file, label
        fields = [field for kind in kinds for field in msgspec.structs.fields(kind)]
        self._flags = {flag_of(field): field.name for field in fields}
        self._defaults = {field.name: field.default for field in fields}
        self.keys = [key for key in (*self._defaults, *also) if key not in without]
        self.given: dict[str, Any] = {}
        """As written, under each key's own spelling."""
        if not isinstance(given, dict):
            raise self.error("it is not a table.", f"Write {label} on a line above its keys.")
        for written, value in given.items():
            key = self._key(written, without)
            if key in self.given:
                raise self.error(f"{key} is given twice.", "Remove one.")
            self.given[key] = value

    def options(self, kind: type[Chosen], **inherited: Any) -> Chosen:
        """The table's own values count before those that it inherits."""
        values = inherited | self.given
        with self.blaming():
            return kind(
                **{
                    key: self.placed(value) if key in _PATHS and key in self.given else value
                    for key, value in values.items()
                    if key in kind.__struct_fields__
                }
            )

    def text(self, key: str, example: str) -> str:
        if not (isinstance(value := self.given.get(key), str) and value.strip()):
            fault = f"can't be {value!r}" if key in self.given else "is missing"
            raise self.error(f"{key} {fault}.", f'Give it as {key} = "{example}".')
        return value

    def texts(self, key: str, example: str) -> list[str]:
        """One will do for a list of them."""
        values = self.given.get(key, [])
        values = [values] if isinstance(values, str) else values
        if not (isinstance(values, list) and all(isinstance(x, str) and x for x in values)):
            raise self.error(f"{key} can't be {values!r}.", f'Give it as {key} = ["{example}"].')
        return values

    def placed(self, value: Any) -> Any:
        """A path is relative to the file."""
        if isinstance(value, list):
            return list(map(self.placed, value))
        if not isinstance(value, str) or not value or "://" in value:
            return value
        return str(self.file.parent / expanded(value))

    def placed_or_named(self, value: str) -> str:
        """For what may also be a hub id. What lies in the working folder is never meant."""
        path = Path(self.placed(value))
        is_path = value.startswith(".") or bool({"*", "?", "["} & {*value}) or path.exists()
        return str(path) if is_path or Path(value).exists() else value

    def decisive(self, harmless: Collection[str], **resolved: Any) -> dict[str, Any]:
        """The keys that decide the output, by the names that messages give them.

        `resolved` has what some of them come to, such as a path's content.
        """
        return {
            f"{self.label} {key}".strip(): value
            for key, value in (self.given | resolved).items()
            if key not in harmless and value not in (self._defaults.get(key), None, {}, [])
        }

    def error(self, cause: str, remedy: str) -> UsageError:
        place = f"{self.file}, {self.label}" if self.label else self.file
        return UsageError(f"In {place}: {cause}", remedy)

    @contextmanager
    def blaming(self, key: str = "") -> Iterator[None]:
        """A stage's complaint becomes one about this table, and its flags become keys."""
        try:
            yield
        except Unreachable:
            raise
        except DraftcacheError as error:
            cause, remedy = map(self._in_keys, (error.cause, error.remedy))
            raise self.error(f"{key}: {cause}" if key else cause, remedy) from error

    def _in_keys(self, text: str) -> str:
        flags = self._flags | {f"--{key}": key for key in self.keys}
        return re.sub(r"(?<![\w-])--[a-z-]+", lambda flag: flags.get(flag[0], flag[0]), text)

    def _key(self, written: str, without: Mapping[str, str]) -> str:
        """Letter case is ignored, and a flag's spelling is as good as its field's."""
        plain = written.strip("-").lower()
        key = self._flags.get(f"--{plain.replace('_', '-')}", plain.replace("-", "_"))
        if key in self.keys:
            return key
        near = difflib.get_close_matches(key, self.keys, n=1)
        usual = f"Did you mean {near[0]}?" if near else f"Its keys are: {', '.join(self.keys)}."
        raise self.error(f"there is no key {written!r}.", without.get(key, usual))
