"""The manifest that says what made an output, and the guard on where an output may go."""

import json
from collections.abc import Iterator
from typing import Any, ClassVar, Self, TypeVar

from .errors import DamageError, DraftcacheError
from .records import FORMAT_PREFIX, Record, checked_fields
from .store import Store, remove_abandoned

MANIFEST = "manifest.json"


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


def kind_of(store: Store) -> str:
    """Which stage's output a folder holds, as named in `KINDS`."""
    fields = checked_fields(_manifest_bytes(store), store.describe(MANIFEST))
    return str(fields["format"]).removeprefix(FORMAT_PREFIX)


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


def holds_a_model(store: Store) -> bool:
    return store.exists("config.json") and bool(store.glob("*.safetensors", "*.bin"))
