"""What speculators wraps around any drafter's config."""

from .base import Format, Settings, Trained
from .hf_config import Json, lookup

_VERIFIER = "speculators_config.verifier.name_or_path"
_PROPOSALS = "speculators_config.proposal_methods"
_VERSION = "0.9.0"


class SpeculatorsFormat(Format):
    MARK = "speculators_model_type"
    VERIFIER_NAMES = (_VERIFIER, *Format.VERIFIER_NAMES)
    BLOCK = "transformer_layer_config"

    def recognises(self, config: Json) -> bool:
        return config.get(self.MARK) == self.drafter

    def default_taps(self, fields: Json, blocks: int) -> list[int]:
        return [2, blocks // 2, blocks - 3]  # Whatever the drafter.

    def settings(self, trained: Trained) -> Settings:
        yield from super().settings(trained)
        proposal = {"proposal_type": "greedy", "speculative_tokens": trained.drafter.depth}
        yield self.MARK, self.drafter
        yield "speculators_version", _VERSION
        yield "speculators_config.algorithm", self.drafter
        yield "speculators_config.default_proposal_method", "greedy"
        yield _PROPOSALS, [proposal]
        yield _VERIFIER, trained.verifier.model
        yield (
            "speculators_config.verifier.architectures",
            (trained.verifier_config.get("architectures") or []),
        )


def speculative_tokens(config: Json) -> object:
    proposals = lookup(config, _PROPOSALS)
    first = proposals[0] if isinstance(proposals, list) and proposals else None
    return lookup(first, "speculative_tokens")
