"""One drafter in one format: tables of names, and the rules that read and write by them."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import msgspec
from torch import Tensor

from ...core.drafters import DRAFTERS
from ...verifier.info import VerifierInfo
from ...verifier.servers import RELEASES, SGLANG, VLLM, by_server, obstacles
from ..drafters.base import EMBEDDING, HEAD, Drafter
from .commands import is_outgrown, needs_own_code, sglang_command, vllm_command
from .hf_config import Json, Key, Unreadable, check_neutral, lookup, nested, read_block, write_block
from .vocabulary import write_vocabulary

Settings = Iterator[tuple[str, Any]]

# In config.json, so that it goes wherever the servers' files are copied.
_TRAINED_FOR, _OWN_ENDS = "draftcache.verifier", "draftcache.own_ends"


@dataclass(frozen=True)
class Trained:
    """A drafter, and what a checkpoint must say of its verifier."""

    drafter: Drafter[Any]
    verifier: VerifierInfo
    verifier_config: Json
    own_ends: tuple[str, ...]
    """The embedding and head, where they are not the verifier's."""


class Format:
    MARK: ClassVar[str] = ""
    """A key that only this format has. A config with one is not offered to formats without."""
    ARCHITECTURE: ClassVar[str]
    OTHER_ARCHITECTURES: ClassVar[tuple[str, ...]] = ()
    """What other trainers call it."""
    MODEL_TYPE: ClassVar[str]
    VLLM_METHOD: ClassVar[str | None] = None
    """If it is not the drafter's name."""
    BLOCK: ClassVar[str] = ""
    """The table of config.json that describes the blocks, if it is not the top level."""
    KEYS: ClassVar[tuple[Key, ...]]
    TAPS: ClassVar[Mapping[str, int]]
    """Each list of layer ids, and what it adds to a tap. All that are there must agree."""
    OTHER_TAPS: ClassVar[Mapping[str, int]] = {}
    """Those that only other trainers write."""
    NEUTRAL: ClassVar[Mapping[str, Any]] = {}
    """Settings that we lack, and the value at which each changes nothing."""
    TENSORS: ClassVar[Mapping[str, str]] = {}
    """Our prefixes of tensor names, and the format's where they differ."""
    OTHER_TENSORS: ClassVar[Mapping[str, str]] = {}
    """Prefixes that other trainers write, and ours for each."""
    IGNORED_TENSORS = ("verifier_lm_head.weight", "verifier_norm.weight", "rotary_emb.inv_freq")
    """Trainers save these beside the drafter, and no server reads them."""
    UNSUPPORTED_FILES: ClassVar[tuple[str, ...]] = ("mask_embedding.pt",)
    """Servers load these beside the weights, and we don't."""
    VERIFIER_NAMES: ClassVar[tuple[str, ...]] = ("base_model_name_or_path",)

    def __init__(self, name: str, drafter: str) -> None:
        self.name, self.drafter = name, drafter

    def recognises(self, config: Json) -> bool:
        return any(
            config.get("architectures") == [name]
            for name in (self.ARCHITECTURE, *self.OTHER_ARCHITECTURES)
        )

    def refusal(self, trained: Trained) -> str | None:
        """Why this format would serve another drafter than the one that was trained."""
        return None

    def caveats(self, trained: Trained) -> Iterator[str]:
        """What a server needs to serve it as trained, or what another trainer would change."""
        return iter(())

    def changes(self, trained: Trained) -> Iterator[tuple[str, str]]:
        """Each server that reads this format but would change one of its settings, and how."""
        return iter(())

    def sglang_flags(self, depth: int) -> list[str] | None:
        """Besides the algorithm and the count of tokens. None if it doesn't read this format."""
        return None

    def commands(self, trained: Trained, folder: str) -> dict[str, list[str]]:
        """For each server that reads this format."""
        verifier, depth = trained.verifier, trained.drafter.depth
        commands = {VLLM: vllm_command(verifier, folder, self.VLLM_METHOD or self.drafter, depth)}
        if (own := self.sglang_flags(depth)) is not None:
            flags = [
                f"--speculative-algorithm={DRAFTERS[self.drafter].algorithm}",
                *own,
                f"--speculative-num-draft-tokens={depth + 1}",  # It counts the anchor.
            ]
            block = dict(write_block(trained.drafter.config, self.MODEL_TYPE))
            outgrown = is_outgrown(block, trained.verifier_config)
            commands[SGLANG] = sglang_command(verifier, folder, flags, outgrown=outgrown)
        trust = ["--trust-remote-code"] * needs_own_code(trained.verifier_config)
        return {server: words + trust for server, words in commands.items()}

    def serve_commands(self, trained: Trained, folder: str) -> dict[str, str]:
        """For each server that serves it as trained."""
        commands, unserved = self.commands(trained, folder), self.unserved(trained)
        return {name: shlex.join(words) for name, words in commands.items() if name not in unserved}

    def unserved(self, trained: Trained) -> dict[str, str]:
        """Why each of the others gets no command."""
        known = obstacles(trained.verifier, self.drafter, trained.drafter.config.taps)
        unread = f"does not read {self.drafter} in the {self.name} format"
        readers = self.commands(trained, "")
        others = [(name, unread) for name in RELEASES if name not in readers]
        return by_server(chain(known, self.changes(trained), others))

    def write_config(self, trained: Trained) -> Json:
        return nested(self.settings(trained))

    def settings(self, trained: Trained) -> Settings:
        config, verifier = trained.drafter.config, trained.verifier
        yield "architectures", [self.ARCHITECTURE]
        yield "base_model_name_or_path", verifier.model
        yield "base_model_revision", verifier.revision
        yield _TRAINED_FOR, msgspec.to_builtins(verifier)
        yield _OWN_ENDS, list(trained.own_ends)
        # The tensors stay in float32. This is the dtype that a server is to cast them to.
        for name in ("dtype", "torch_dtype"):
            yield name, verifier.dtype
        for name, value in write_block(config, self.MODEL_TYPE):
            yield self.in_block(name), value
        for path, offset in self.TAPS.items():
            yield path, [tap + offset for tap in config.taps]
        for key in self.KEYS:
            value = getattr(config, key.field)
            if value is not None and self.spells_out(key, value):
                yield key.paths[0], value

    def spells_out(self, key: Key, value: object) -> bool:
        return True

    def in_block(self, name: str) -> str:
        return f"{self.BLOCK}.{name}" if self.BLOCK else name

    def read_config(self, config: Json, verifier: VerifierInfo) -> Json:
        """The fields of the drafter's config, but for its taps."""
        check_neutral(config, self.NEUTRAL)
        block = lookup(config, self.BLOCK) if self.BLOCK else config
        if not isinstance(block, dict):
            raise Unreadable(f"its config has no {self.BLOCK}")
        fields = read_block(block, self.MODEL_TYPE)
        check_neutral(config, {"target_hidden_size": fields["hidden_size"]})
        fields["verifier_layers"] = verifier.num_layers
        fields["draft_vocab_size"] = fields["vocab_size"]
        found = {key.field: key.read(config) for key in self.KEYS}
        return fields | {name: value for name, value in found.items() if value is not None}

    def write_tensors(self, trained: Trained) -> dict[str, Tensor]:
        drafter = trained.drafter
        tensors = dict(drafter.state_dict())
        del tensors["d2t"]
        tensors |= write_vocabulary(drafter.vocabulary, tensors[HEAD], drafter.config.vocab_size)
        for name in self.left_to_the_verifier(trained):
            del tensors[name]
        return renamed(tensors, self.TENSORS)

    def left_to_the_verifier(self, trained: Trained) -> list[str]:
        return [] if EMBEDDING in trained.own_ends else [EMBEDDING]

    def read_origin(self, config: Json) -> tuple[VerifierInfo | None, tuple[str, ...]]:
        """The verifier that it was trained for and its own ends, if draftcache exported it."""
        verifier = msgspec.convert(lookup(config, _TRAINED_FOR), VerifierInfo | None)
        return verifier, tuple(lookup(config, _OWN_ENDS) or ())

    def named_taps(self, config: Json) -> dict[str, list[int]]:
        """By the key that names them."""
        found = {}
        for path, offset in {**self.TAPS, **self.OTHER_TAPS}.items():
            if ids := lookup(config, path):
                if not isinstance(ids, list) or not all(type(each) is int for each in ids):
                    raise Unreadable(f"its {path} is not a list of layers")
                found[path] = [each - offset for each in ids]
        return found

    def default_taps(self, fields: Json, blocks: int) -> list[int]:
        """What this format's readers take where a checkpoint names none."""
        return DRAFTERS[self.drafter].usual_taps(blocks)


def renamed(tensors: Mapping[str, Tensor], prefixes: Mapping[str, str]) -> dict[str, Tensor]:
    def rename(name: str) -> str:
        old = next((old for old in prefixes if name.startswith(old)), None)
        return name if old is None else prefixes[old] + name.removeprefix(old)

    return {rename(name): tensor for name, tensor in tensors.items()}
