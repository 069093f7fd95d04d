"""What all checkpoints of the speculators library share."""

from .base import Format, Settings, Trained
from .keys import Json, lookup

VERIFIER = "speculators_config.verifier.name_or_path"
_PROPOSALS = "speculators_config.proposal_methods"
_VERSION = "0.9.0"


class Speculators(Format):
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
