"""The identity of a model that lies in a folder."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from ..core.records import fingerprint

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
_HASHED_WHOLE = 1 << 30
_WINDOW = 1 << 14


def weight_files(folder: Path) -> list[Path]:
    """Safetensors files where there are any, as transformers prefers them."""
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHT_FILES)), [])


def fingerprint_folder(folder: Path) -> str:
    """Covers the config and the weights, and not where or when they were saved."""
    files = [folder / "config.json", *weight_files(folder)]
    return fingerprint({path.name: _digest(path) for path in files})


def read_header(file: BinaryIO) -> dict[str, Any]:
    """A safetensors file's tensors by name. Leaves the file at the start of their data."""
    header: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    return header


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    sampled = path.suffix == ".safetensors" and path.stat().st_size > _HASHED_WHOLE
    with path.open("rb") as file:
        for data in _samples(file) if sampled else iter(lambda: file.read(1 << 20), b""):
            digest.update(data)
    return digest.hexdigest()


def _samples(file: BinaryIO) -> Iterator[bytes]:
    """The start, middle and end of every tensor: reading a terabyte on each rerun is too slow."""
    header = read_header(file)
    origin = file.tell()
    yield json.dumps(header, sort_keys=True).encode()
    for start, stop in sorted(entry["data_offsets"] for entry in header.values()):
        for offset in (start, (start + stop) // 2, max(start, stop - _WINDOW)):
            file.seek(origin + offset)
            yield file.read(min(_WINDOW, stop - offset))
