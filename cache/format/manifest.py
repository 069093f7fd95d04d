"""What made a cache, and the names of its files. docs/cache-format.md specifies them."""

from typing import Any, ClassVar

import msgspec

from ...core.manifest import Manifest
from ...core.options import DtypeName
from ...core.records import fingerprint
from ...prep.templates.spec import TemplateSpec
from ...verifier.info import VerifierInfo

INDEX = "index.parquet"
INDEX_RECORD = "index.json"
WEIGHTS = "verifier.safetensors"
VERIFIER_RECORD = "verifier.json"
VERIFIER_FOLDER = "verifier/"

_NUMBER = "[0-9]" * 7
SHARD_FILES = f"shards/{_NUMBER}-{'[0-9a-f]' * 16}.safetensors"
SHARD_RECORDS = f"shards/{_NUMBER}.json"
DAMAGE_MARKS = f"shards/{_NUMBER}.damaged"
SAVED_BY_TRANSFORMERS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


def shard_file(number: int, checksum: str) -> str:
    """Named after its bytes, so that two writers who round differently never share a file."""
    return f"shards/{number:07}-{checksum}.safetensors"


def shard_record(number: int) -> str:
    return f"shards/{number:07}.json"


def damage_mark(number: int) -> str:
    return f"shards/{number:07}.damaged"


def shard_number(name: str) -> int:
    return int(name.removeprefix("shards/")[:7])


class CacheManifest(Manifest, frozen=True, kw_only=True):
    KIND: ClassVar[str] = "cache"
    FILES: ClassVar[tuple[str, ...]] = (
        INDEX_RECORD,  # The first to go, so that a half-deleted cache never looks finished.
        INDEX,
        VERIFIER_RECORD,
        WEIGHTS,
        *(VERIFIER_FOLDER + name for name in SAVED_BY_TRANSFORMERS),
        SHARD_RECORDS,
        SHARD_FILES,
        DAMAGE_MARKS,
    )
    INFORMATIVE: ClassVar[tuple[str, ...]] = ("verifier.model", "shards", "plan", "origin")

    verifier: VerifierInfo
    prepared: str
    """The prepared data's fingerprint."""
    template: TemplateSpec
    layers: tuple[int, ...]
    dtype: DtypeName
    codec: str
    earlier_codecs: tuple[str, ...] = ()
    """The lossy codecs that the states went through before `recode` gave them this one."""
    engine: str
    arithmetic: dict[str, Any]
    """The settings, where any were given, that change what the engine computes."""
    shard_tokens: int
    shards: int
    plan: str
    """A fingerprint of which sample goes where."""
    origin: str = ""
    """A fingerprint of all the above. Every commit record repeats it."""

    @property
    def state_shape(self) -> tuple[int, int]:
        """One token's states: the taps, then `final`."""
        return len(self.layers) + 1, self.verifier.hidden_size

    @property
    def slot_names(self) -> list[str]:
        return [*(f"tap {tap}" for tap in self.layers), "final"]

    def signed(self) -> "CacheManifest":
        """With its `origin` filled in. Where the verifier was found is no part of that."""
        anywhere = msgspec.structs.replace(self.verifier, model="")
        settings = msgspec.structs.replace(self, verifier=anywhere, origin="")
        return msgspec.structs.replace(self, origin=fingerprint(settings))
