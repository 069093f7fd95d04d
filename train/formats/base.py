"""One drafter in one format: tables of names, and the rules that read and write by them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...core.console import warn
from ...verifier.info import VerifierInfo
from ...verifier.taps import default_taps
from ..drafters.base import EMBEDDING, HEAD, Drafter
from .hf_config import Json, Key, Unreadable, check_neutral, lookup, nested, read_block, write_block

Settings = Iterator[tuple[str, Any]]

VERIFIER = "speculators_config.verifier.name_or_path"
_PROPOSALS = "speculators_config.proposal_methods"
_VERSION = "0.9.0"


@dataclass(frozen=True)
class Trained:
    """A drafter, and what a checkpoint must say of its verifier."""

    drafter: Drafter[Any]
    verifier: VerifierInfo
    verifier_architectures: list[str]
    own_ends: tuple[str, ...]
    """The embedding and head, where they are not the verifier's."""


class Format:
    NAME: ClassVar[str]
    DRAFTER: ClassVar[str]
    ARCHITECTURE: ClassVar[str]
    MODEL_TYPE: ClassVar[str]
    BLOCK: ClassVar[str] = ""
    """The table of config.json that describes the blocks, if it is not the top level."""
    KEYS: ClassVar[tuple[Key, ...]]
    TAPS: ClassVar[Mapping[str, int]]
    """Each list of layer ids, and what it adds to a tap. The first that is there is read."""
    NEUTRAL: ClassVar[Mapping[str, Any]] = {}
    """Settings that we lack, and the value at which each changes nothing."""
    TENSORS: ClassVar[Mapping[str, str]] = {}
    """Our prefixes of tensor names, and the format's where they differ."""

    def recognises(self, config: Json) -> bool:
        raise NotImplementedError

    def refusal(self, trained: Trained) -> str | None:
        """Why this format would serve another drafter than the one that was trained."""
        return None

    def caveats(self, trained: Trained) -> Iterator[str]:
        """What some reader of this format would ignore or change."""
        return iter(())

    def sglang_flags(self, trained: Trained) -> list[str] | None:
        """None if SGLang can't read this format."""
        return None

    def write_config(self, trained: Trained) -> Json:
        return nested(self.settings(trained))

    def settings(self, trained: Trained) -> Settings:
        config, verifier = trained.drafter.config, trained.verifier
        yield "architectures", [self.ARCHITECTURE]
        yield "base_model_name_or_path", verifier.model
        yield "base_model_revision", verifier.revision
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
        """The fields of the drafter's config."""
        check_neutral(config, self.NEUTRAL)
        block = lookup(config, self.BLOCK) if self.BLOCK else config
        if not isinstance(block, dict):
            raise Unreadable(f"its config has no {self.BLOCK}")
        fields = read_block(block, self.MODEL_TYPE)
        check_neutral(config, {"target_hidden_size": fields["hidden_size"]})
        fields["taps"] = self._read_taps(config, verifier.num_layers)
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

    def _read_taps(self, config: Json, depth: int) -> list[int]:
        found = {}
        for path, offset in self.TAPS.items():
            if ids := lookup(config, path):
                if not isinstance(ids, list) or not all(type(each) is int for each in ids):
                    raise Unreadable(f"its {path} is not a list of layers")
                found[path] = [each - offset for each in ids]
        if not found:
            taps = list(default_taps(self.DRAFTER, depth))
            warn(f"The checkpoint names no layers, so it is given the usual taps, {taps}.")
            return taps
        (path, taps), *others = found.items()
        for other in (other for other, its_taps in others if its_taps != taps):
            warn(f"The checkpoint's {path} and {other} name different taps. Using {taps}.")
        if not all(0 <= tap < depth for tap in taps):
            raise Unreadable(f"it reads the taps {taps}, and this verifier has 0 to {depth - 1}")
        return taps


def renamed(tensors: Mapping[str, Tensor], prefixes: Mapping[str, str]) -> dict[str, Tensor]:
    def rename(name: str) -> str:
        old = next((old for old in prefixes if name.startswith(old)), None)
        return name if old is None else prefixes[old] + name.removeprefix(old)

    return {rename(name): tensor for name, tensor in tensors.items()}


def write_vocabulary(ids: Tensor, head: Tensor, vocab_size: int) -> dict[str, Tensor]:
    """The head and its map, in order of id: speculators picks the verifier's rows by `t2d`."""
    ids, order = ids.sort()
    tensors = {HEAD: head[order]}
    if len(ids) < vocab_size:  # Otherwise vLLM has no parameter for d2t, and fails on it.
        tensors["d2t"] = ids - torch.arange(len(ids))
        tensors["t2d"] = torch.zeros(vocab_size, dtype=torch.bool).index_fill(0, ids, True)
    return tensors


def read_vocabulary(
    d2t: Tensor | None, t2d: Tensor | None, draft_vocab_size: int, vocab_size: int
) -> dict[str, Tensor]:
    """The map in the order given, which in ModelOpt's checkpoints is that of frequency."""
    if d2t is None and draft_vocab_size == vocab_size:
        return {}
    if d2t is None or d2t.shape != (draft_vocab_size,) or d2t.is_floating_point():
        raise Unreadable(f"it drafts from {draft_vocab_size:,} tokens, but has no d2t to list them")
    ids = (d2t + torch.arange(len(d2t))).unique()
    if len(ids) < len(d2t) or ids[0] < 0 or ids[-1] >= vocab_size:
        raise Unreadable("its d2t does not hold offsets to distinct tokens of the verifier")
    if t2d is not None and len(ids) < vocab_size and not torch.equal(t2d.nonzero()[:, 0], ids):
        raise Unreadable("its d2t and t2d name different tokens")
    return {"d2t": d2t.long()}


class SpeculatorsFormat(Format):
    NAME = "speculators"
    BLOCK = "transformer_layer_config"

    def recognises(self, config: Json) -> bool:
        return config.get("speculators_model_type") == self.DRAFTER

    def settings(self, trained: Trained) -> Settings:
        yield from super().settings(trained)
        proposal = {"proposal_type": "greedy", "speculative_tokens": trained.drafter.depth}
        yield "speculators_model_type", self.DRAFTER
        yield "speculators_version", _VERSION
        yield "speculators_config.algorithm", self.DRAFTER
        yield "speculators_config.default_proposal_method", "greedy"
        yield _PROPOSALS, [proposal]
        yield VERIFIER, trained.verifier.model
        yield "speculators_config.verifier.architectures", trained.verifier_architectures


def speculative_tokens(config: Json) -> object:
    proposals = lookup(config, _PROPOSALS)
    first = proposals[0] if isinstance(proposals, list) and proposals else None
    return lookup(first, "speculative_tokens")
