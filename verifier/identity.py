"""Knows a verifier by its content: the same from a hub id as from any copy of its files."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from ..core.console import Progress
from ..core.errors import DraftcacheError
from ..core.notes import recall, remember
from ..core.parallel import ordered_map
from ..core.records import fingerprint
from .adapter import adapter_files
from .files import WHOLE_WEIGHTS, ModelFiles

_WORTH_REMEMBERING = 1 << 24
# A change within the same tick of a file system's clock would leave a file's times as they were.
_SECONDS_TO_SETTLE = 2
_VERSION1_HASHED_WHOLE = 1 << 30
_VERSION1_WINDOW = 1 << 14


def weights_fingerprint(model: ModelFiles) -> str:
    """Covers every byte of the config and the weights. It downloads no weights, if it can."""
    if own := adapter_files(model):
        return fingerprint([weights_fingerprint(model.base()), *(_sha256(model, x) for x in own)])
    names = ["config.json", *weight_files(model)]
    with Progress("Hashing the verifier", len(names), "files", visible=len(names) > 2) as progress:
        digests = list(progress.track(ordered_map(lambda name: _sha256(model, name), names)))
    return fingerprint(dict(zip(names, digests, strict=True)))


def weight_files(model: ModelFiles) -> list[str]:
    """Those that transformers would load, and no other copy that lies beside them."""
    named = model.json("config.json").get("transformers_weights")
    candidates = [str(named)] if named else WHOLE_WEIGHTS
    # Safetensors at hand need no word from the hub. A pickle does: it serves only without them.
    found = next(chain(filter(model.at_hand, candidates[:2]), filter(model.has, candidates)), "")
    if not found:
        raise DraftcacheError(
            f"{model.name} holds no weights.",
            "Give --model a folder with the whole model, or a hub id.",
        )
    if not found.endswith(".json"):
        return [found]
    return sorted(set(model.json(found).get("weight_map", {}).values()))


def read_header(file: BinaryIO) -> dict[str, Any]:
    """A safetensors file's tensors by name. Leaves the file at the start of their data."""
    header: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    return header


def _sha256(model: ModelFiles, name: str) -> str:
    if not model.at_hand(name) and (stated := model.stated_sha256(name)):
        return stated
    if (path := model.find(name)) is None:
        raise DraftcacheError(
            f"{model.name} lacks {name}, which its index lists.",
            "Download or save the model again.",
        )
    return _once(path, "sha256", lambda file: hashlib.file_digest(file, "sha256").hexdigest())


def _once(path: Path, method: str, digest: Callable[[Any], str]) -> str:
    """Remembered for as long as the file is untouched. No program can set its change time back."""
    before = path.stat()
    stamp = (path.resolve(), before.st_ino, before.st_size, before.st_mtime_ns, before.st_ctime_ns)
    key, is_large = [method, *map(str, stamp)], before.st_size >= _WORTH_REMEMBERING
    if is_large and (known := recall("weights", key, str)):
        return known
    has_settled = time.time() - before.st_ctime > _SECONDS_TO_SETTLE
    with path.open("rb") as file:
        found = digest(file)
    if is_large and has_settled:
        remember("weights", key, found)
    return found


def version1_ids(model: ModelFiles) -> tuple[str, ...]:
    """What outputs in version 1 of their formats may call this verifier."""
    if adapter_files(model):  # It ignored the adapter, so what it made is another verifier's.
        return ()
    if not model.is_folder:
        return (fingerprint(model.revision),)
    folder = Path(model.name)
    weights = [*folder.glob("*.safetensors")] or [*folder.glob("pytorch_model*.bin")]
    files = [folder / "config.json", *weights]
    digests = {path.name: _once(path, "version1", _version1_digest) for path in files}
    return fingerprint(digests), *snapshot_ids(model.name)


def snapshot_ids(folder: str) -> tuple[str, ...]:
    """Version 1 knew a hub id by its commit, which also names its folder in the hub's cache."""
    path = Path(folder)
    is_snapshot = path.is_absolute() and path.match("models--*/snapshots/*")
    return (fingerprint(path.name),) if is_snapshot else ()


def _version1_digest(file: BinaryIO) -> str:
    path, digest = Path(file.name), xxhash.xxh3_128()
    sampled = path.suffix == ".safetensors" and path.stat().st_size > _VERSION1_HASHED_WHOLE
    for data in _version1_samples(file) if sampled else iter(lambda: file.read(1 << 20), b""):
        digest.update(data)
    return digest.hexdigest()


def _version1_samples(file: BinaryIO) -> Iterator[bytes]:
    header = read_header(file)
    origin = file.tell()
    yield json.dumps(header, sort_keys=True).encode()
    for start, stop in sorted(entry["data_offsets"] for entry in header.values()):
        for offset in (start, (start + stop) // 2, max(start, stop - _VERSION1_WINDOW)):
            file.seek(origin + offset)
            yield file.read(min(_VERSION1_WINDOW, stop - offset))
