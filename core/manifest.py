"""Versioned, checksummed JSON records, and the manifest that says what made an output."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, ClassVar, Self, TypeVar

import msgspec

from .atomic import remove_abandoned
from .errors import DamageError, DraftcacheError
from .store import Store

MANIFEST = "manifest.json"
_FORMAT_PREFIX = "draftcache."
_ENDING = re.compile(rb'\n "checksum": "[0-9a-f]{64}"\n}\n$')
_RESTORE = "Restore it from a copy, or redo the output from the start with --overwrite."


def fingerprint(value: object) -> str:
    """SHA-256 of a value as compact, ASCII-only JSON with sorted keys."""
    plain = msgspec.to_builtins(value, enc_hook=str, str_keys=True)
    text = json.dumps(plain, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A JSON file that carries its format's name, its version and its own checksum."""

    KIND: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def to_bytes(self) -> bytes:
        fields = {"format": _FORMAT_PREFIX + self.KIND, "version": self.VERSION}
        fields |= msgspec.to_builtins(self, enc_hook=str, str_keys=True)
        return json.dumps(fields | {"checksum": fingerprint(fields)}, indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, where: str) -> Self:
        fields = _checked_fields(data, where)
        kind = fields["format"].removeprefix(_FORMAT_PREFIX)
        if kind != cls.KIND:
            raise DraftcacheError(
                f"{where} describes {KINDS.get(kind, kind)}, "
                f"where {KINDS.get(cls.KIND, cls.KIND)} is needed.",
                "Check the path: `draftcache inspect` shows what a folder holds.",
            )
        if fields["version"] > cls.VERSION:
            raise DraftcacheError(
                f"{where} is in version {fields['version']} of the {kind} format, "
                f"and this draftcache reads up to version {cls.VERSION}.",
                "Upgrade draftcache.",
            )
        try:
            return msgspec.convert(fields, cls, str_keys=True, dec_hook=lambda to, raw: to(raw))
        except msgspec.ValidationError as error:
            raise DamageError(f"{where} is malformed: {error}.", _RESTORE) from error


class Manifest(Record, frozen=True, kw_only=True):
    """The inputs and settings behind an output folder."""

    FILES: ClassVar[tuple[str, ...]]
    """Glob patterns for all that the stage writes beside the manifest, and so may delete."""

    INFORMATIVE: ClassVar[tuple[str, ...]] = ()
    """Dotted fields that a rerun may differ in: results, and where the inputs were found."""

    @classmethod
    def read(cls, store: Store) -> Self:
        return cls.from_bytes(_manifest_bytes(store), store.describe(MANIFEST))

    def write(self, store: Store) -> None:
        store.write(MANIFEST, self.to_bytes())


AnyManifest = TypeVar("AnyManifest", bound=Manifest)

KINDS = {
    "selection": "a selection",
    "prepared": "prepared data",
    "cache": "a cache",
    "run": "a training run",
    "run-export": "an exported drafter",
    "cache-export": "an exported cache",
}


def kind_of(store: Store) -> str:
    """Which stage's output a folder holds, as named in `KINDS`."""
    fields = _checked_fields(_manifest_bytes(store), store.describe(MANIFEST))
    return str(fields["format"]).removeprefix(_FORMAT_PREFIX)


def claim(store: Store, wanted: AnyManifest, *, overwrite: bool = False) -> AnyManifest:
    """Make `store` the home of the output that `wanted` describes, and return its manifest.

    The same inputs resume. Others are refused, or with `overwrite` replace what is there.
    """
    if store.folder:
        remove_abandoned(store.folder)
    strays = store.glob(*wanted.FILES)
    if not store.exists(MANIFEST):
        if strays and not overwrite:
            raise DraftcacheError(
                f"{store} has no manifest, but holds {strays[0]}, which would be replaced.",
                "Choose another --out, or add --overwrite.",
            )
        for name in strays:
            store.delete(name)
        if store.create(MANIFEST, wanted.to_bytes()):
            return wanted
    try:
        found = wanted.read(store)
    except DamageError:
        if not overwrite:
            raise
    else:
        changes = differences(found, wanted)
        if not changes:
            return found
        if not overwrite:
            raise DraftcacheError(
                f"{store} was made with other inputs: {'; '.join(changes)}.",
                "Choose another --out, or add --overwrite to replace it.",
            )
    for name in store.glob(*wanted.FILES):
        store.delete(name)
    wanted.write(store)
    return wanted


def differences(old: Manifest, new: Manifest) -> list[str]:
    """Each setting that differs, in words."""
    before, after = (json.loads(manifest.to_bytes()) for manifest in (old, new))
    return list(_differences(before, after, "", {"checksum", *new.INFORMATIVE}))


def _differences(old: Any, new: Any, name: str, ignored: set[str]) -> Iterator[str]:
    if name in ignored or _same(old, new):
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            field = f"{name}.{key}" if name else key
            yield from _differences(old.get(key), new.get(key), field, ignored)
    elif max(len(json.dumps(old)), len(json.dumps(new))) > 60:
        yield f"{name} has changed"
    else:
        yield f"{name} was {json.dumps(old)}, and is now {json.dumps(new)}"


def _same(old: Any, new: Any) -> bool:
    """1 equals 1.0, but 0 is not false: a chat template can tell those apart."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_same(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    return bool(old == new) and isinstance(old, bool) == isinstance(new, bool)


def _manifest_bytes(store: Store) -> bytes:
    try:
        return store.read(MANIFEST)
    except (FileNotFoundError, NotADirectoryError) as error:
        absent = store.folder is not None and not store.folder.exists()
        raise DraftcacheError(
            f"{store} does not exist." if absent else f"{store} holds no {MANIFEST}.",
            "Give the folder that the stage before wrote with --out.",
        ) from error


def _checked_fields(data: bytes, where: str) -> dict[str, Any]:
    # Our files start in one way and end in another, so a flipped bit or a cut leaves one of them.
    start = f'{{\n "format": "{_FORMAT_PREFIX}'.encode()
    written = data.rstrip(b"\0")  # A crash can leave zeros where the bytes were to go.
    if not (start.lstrip(b"{\n ") in data or start.startswith(written) or _ENDING.search(data)):
        raise DraftcacheError(f"{where} was not written by draftcache.", "Use another folder.")
    try:
        fields = json.loads(data)
    except ValueError as error:
        raise DamageError(f"{where} is damaged: it is not valid JSON.", _RESTORE) from error
    if not isinstance(fields, dict) or fields.pop("checksum", None) != fingerprint(fields):
        raise DamageError(f"{where} is damaged: its checksum does not match.", _RESTORE)
    return fields
