"""The manifest that says what made an output, and the guard on where an output may go."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, ClassVar, Self, TypeVar

from .errors import DamageError, DraftcacheError, UsageError
from .records import FORMAT_PREFIX, KINDS, Record, checked_fields
from .store import Location, Store, remove_abandoned

MANIFEST = "manifest.json"

_OWN_FOLDER = "Give --out a folder of its own."
_MODEL_CONFIGS = ("config.json", "adapter_config.json", "params.json")
_MODEL_WEIGHTS = ("*.safetensors", "*.bin", "*.gguf", "*.pth")
_UNSET = object()

_DIGEST = re.compile('"[0-9a-f]{32}"')


class Manifest(Record, frozen=True, kw_only=True):
    """The inputs and settings behind an output folder."""

    FILES: ClassVar[tuple[str, ...]]
    """Glob patterns for all that the stage writes beside the manifest, and so may delete."""

    RECORDS: ClassVar[tuple[str, ...]] = ()
    """Those of them that are records. One proves the folder ours when the manifest is lost."""
    FOREIGN: ClassVar[tuple[str, ...]] = ()
    """Others' files that a reader of this output would take for a part of it."""

    INFORMATIVE: ClassVar[tuple[str, ...]] = ()
    """Dotted fields that a rerun may differ in: results, and where the inputs were found."""

    @classmethod
    def read(cls, store: Store) -> Self:
        return cls.from_bytes(_manifest_bytes(store), store.describe(MANIFEST))

    def write(self, store: Store) -> None:
        store.write(MANIFEST, self.to_bytes())

    def own_files(self, store: Store) -> list[str]:
        """Those that the run behind this manifest wrote, in the order to delete them."""
        return store.glob(*self.FILES)

    def aligned_with(self, found: Self) -> Self:
        """With `found`'s names for whatever the two hold alike, such as one verifier."""
        return self


AnyManifest = TypeVar("AnyManifest", bound=Manifest)


def kind_of(store: Store) -> str:
    """Which stage's output a folder holds, as named in `KINDS`."""
    fields = checked_fields(_manifest_bytes(store), store.describe(MANIFEST))
    return str(fields["format"]).removeprefix(FORMAT_PREFIX)


def check_destination(
    store: Store, kind: Manifest | type[Manifest], inputs: Iterable[Location] = ()
) -> None:
    """Refuse a folder that is not this stage's to write in. No --overwrite changes that."""
    # Listed before the last look: a run that starts meanwhile writes its manifest first of all.
    present = [] if store.exists(MANIFEST) else store.glob(*kind.FILES, *kind.FOREIGN)
    if store.exists(MANIFEST):
        try:
            kind.read(store)  # Refuses another stage's, and another program's.
        except DamageError:
            _refuse_another_stages_damage(store, kind.KIND)
    elif not _has_record(store, kind):
        if _holds_a_model(store):
            raise DraftcacheError(f"{store} holds a model.", _OWN_FOLDER)
        refuse_others_files(store, present)
    if any(store.is_same(Store(each)) for each in inputs):
        raise UsageError(f"{store} is both an input and --out.", _OWN_FOLDER)


def claim(store: Store, wanted: AnyManifest, *, overwrite: bool = False) -> AnyManifest:
    """Make `store` the home of the output that `wanted` describes, and return its manifest.

    The same inputs resume. Others are refused, or with `overwrite` replace what is there.
    """
    check_destination(store, wanted)
    if store.folder:
        remove_abandoned(store.folder)
    orphans = [] if store.exists(MANIFEST) else store.glob(*wanted.FILES)
    if not store.exists(MANIFEST):
        if orphans and not overwrite:
            raise DraftcacheError(
                f"{store} has lost its manifest, so what made {orphans[0]} is not known.",
                "Restore it from a copy, choose another --out, or add --overwrite.",
            )
        for name in orphans:
            store.delete(name)
        if store.create(MANIFEST, wanted.to_bytes()):
            return wanted

    try:
        found = wanted.read(store)
    except DamageError:
        if not overwrite:
            raise
        return replace_output(store, store.glob(*wanted.FILES), wanted)
    if not (changes := differences(found, wanted)):
        return found
    if not overwrite:
        raise DraftcacheError(
            f"{store} was made with other inputs: {'; '.join(changes)}.",
            "Choose another --out, or add --overwrite to replace it.",
        )
    return replace_output(store, found.own_files(store), wanted)


def replace_output(store: Store, own_files: list[str], wanted: AnyManifest) -> AnyManifest:
    """Delete an output's files, unless another's would be left in the way of the new one."""
    refuse_others_files(store, {*store.glob(*wanted.FILES, *wanted.FOREIGN)} - {*own_files})
    for name in own_files:
        store.delete(name)
    store.free_orphans()
    wanted.write(store)
    return wanted


def _refuse_another_stages_damage(store: Store, own: str) -> None:
    """A damaged manifest mostly still names its kind, and that output may yet be mended."""
    data = store.read(MANIFEST)
    for kind, words in KINDS.items():
        if kind != own and f'"format": "{FORMAT_PREFIX}{kind}"'.encode() in data:
            raise DraftcacheError(f"{store} holds {words}, whose manifest is damaged.", _OWN_FOLDER)


def _has_record(store: Store, kind: Manifest | type[Manifest]) -> bool:
    for name in store.glob(*kind.RECORDS):
        with suppress(DraftcacheError, FileNotFoundError):
            return bool(checked_fields(store.read(name), name))
    return False


def _holds_a_model(store: Store) -> bool:
    has_weights = store.glob(*_MODEL_CONFIGS) and store.glob(*_MODEL_WEIGHTS)
    return bool(has_weights) or store.exists("tokenizer_config.json")


def refuse_others_files(store: Store, names: Iterable[str]) -> None:
    if name := min(names, default=None):
        raise DraftcacheError(
            f"{store} holds {name}, which draftcache did not write, and would replace or mix with.",
            f"{_OWN_FOLDER} If that file is not needed, delete it yourself.",
        )


def differences(old: AnyManifest, new: AnyManifest) -> list[str]:
    """Each setting that differs, in words."""
    before, after = (json.loads(manifest.to_bytes()) for manifest in (old, new.aligned_with(old)))
    return list(_differences(before, after, "", {"checksum", *new.INFORMATIVE}))


def _differences(old: Any, new: Any, name: str, ignored: set[str]) -> Iterator[str]:
    if name in ignored or _same(old, new):
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            field = f"{name}.{key}" if name else key
            yield from _differences(old.get(key, _UNSET), new.get(key, _UNSET), field, ignored)
        return
    before, after = ("not set" if each is _UNSET else json.dumps(each) for each in (old, new))
    is_long = max(len(before), len(after)) > 60 or _DIGEST.fullmatch(before)
    yield f"{name} has changed" if is_long else f"{name} was {before}, and is now {after}"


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
