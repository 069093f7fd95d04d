"""A run's folder: its manifest, and the checksummed files that outlive the cache."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import msgspec
import safetensors.torch
import xxhash
from torch import Tensor

from ..cache.manifest import SAVED_BY_TRANSFORMERS
from ..cache.verifier import VerifierInfo
from ..core.errors import DamageError
from ..core.manifest import Manifest, Record
from ..core.store import Store
from ..prep.templates.spec import TemplateSpec

BASE = "base.json"
FROZEN = "frozen.safetensors"
HELD_OUT = "held-out.json"
VERIFIER_FOLDER = "verifier/"
# A record comes before its tensors, so that it is also deleted before them.
CHECKPOINT_FILES = tuple(
    f"checkpoints/step-{'[0-9]' * 8}.{ending}"
    for ending in ("json", "weights.safetensors", "optimizer.safetensors")
)


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """The options that decide the weights, with their defaults worked out."""

    loss: str
    train_head: bool
    draft_vocab: int | None
    """As asked for. The config has the size that came of it."""
    epochs: int | None
    max_steps: int | None
    batch_tokens: int
    batches_a_step: int
    """Over all ranks, so that a run may resume on another number of them."""
    optimizer: str
    learning_rate: float
    held_out: float
    seed: int
    precision: str


class RunManifest(Manifest, frozen=True, kw_only=True):
    KIND: ClassVar[str] = "run"
    FILES: ClassVar[tuple[str, ...]] = (
        BASE,
        FROZEN,
        HELD_OUT,
        *(VERIFIER_FOLDER + name for name in SAVED_BY_TRANSFORMERS),
        *CHECKPOINT_FILES,
        "metrics.jsonl",
        "metrics.png",
        "tensorboard/events.out.tfevents.*",
    )
    INFORMATIVE: ClassVar[tuple[str, ...]] = ("cache_locations", "verifier.model", "steps")

    drafter: str
    config: dict[str, Any]
    recipe: Recipe
    steps: int
    init: str | None
    """A fingerprint of the weights that training started from."""
    own_ends: tuple[str, ...]
    """The embedding and the head, where they are not the verifier's."""
    caches: tuple[str, ...]
    """Their fingerprints."""
    cache_locations: tuple[str, ...]
    verifier: VerifierInfo
    template: TemplateSpec


class Files(Record, frozen=True, kw_only=True):
    """Commits some files: it is written after them, and holds their checksums."""

    KIND: ClassVar[str] = "run-files"

    checksums: dict[str, str]

    @classmethod
    def commit(cls, store: Store, name: str, files: Mapping[str, bytes]) -> None:
        for path, data in files.items():
            store.write(path, data)
        checksums = {path: xxhash.xxh3_128_hexdigest(data) for path, data in files.items()}
        store.write(name, cls(checksums=checksums).to_bytes())

    @classmethod
    def at(cls, store: Store, name: str) -> Self:
        return cls.from_bytes(_read(store, name), store.describe(name))

    def read(self, store: Store, path: str) -> bytes:
        data = _read(store, path)
        if xxhash.xxh3_128_hexdigest(data) != self.checksums[path]:
            raise _damaged(store, path, "does not match its checksum")
        return data


def damage_in(store: Store, record: str) -> list[str]:
    """What is wrong with the files that this record commits."""
    try:
        files = Files.at(store, record)
    except DamageError as error:
        return [error.cause]
    damage = []
    for path in files.checksums:
        try:
            files.read(store, path)
        except DamageError as error:
            damage.append(error.cause)
    return damage


def tensor_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    # Cloned, because safetensors refuses tensors that share memory, as a tied head does.
    copies = {
        name: each.detach().to("cpu", copy=True).contiguous() for name, each in tensors.items()
    }
    return safetensors.torch.save(copies)


def _read(store: Store, path: str) -> bytes:
    try:
        return store.read(path)
    except FileNotFoundError:
        raise _damaged(store, path, "is missing") from None


def _damaged(store: Store, path: str, how: str) -> DamageError:
    return DamageError(
        f"{store.describe(path)} {how}.", "Run the same `draftcache train` command to rebuild it."
    )
