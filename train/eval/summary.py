"""What `eval` found, by each of its three ways of measuring."""

import msgspec

from ...core.errors import DraftcacheError
from .acceptance import Acceptance
from .calibration import Calibration

_OWN_TEXT_SHARE = 0.9  # Rounding and lossy codecs keep it under 1. Other text is far below.


class Replay(msgspec.Struct, frozen=True, kw_only=True):
    """The text that `--cache` was measured on."""

    samples: int
    verifier_share: float
    """Of the answers' tokens, those that greedy decoding would have chosen."""
    trained_on: bool | None
    """Whether a run learnt from this cache, and held none of it out. None for a checkpoint."""

    @property
    def is_own_text(self) -> bool:
        return self.verifier_share >= _OWN_TEXT_SHARE


class Served(Acceptance, frozen=True, kw_only=True):
    """As a server counted it, with one request at a time."""

    server: str
    model: str
    prompts: int
    generated_tokens: int
    tokens_per_second: float


class EvalSummary(Acceptance, frozen=True, kw_only=True):
    """What only decoding here can tell is None under `--cache`, or with a server alone."""

    confidence: Calibration | None = None
    """None for a drafter that has no confidence head."""
    matches_verifier: bool | None = None
    """Whether greedy output is the verifier's own, near-ties apart. None above temperature 0."""
    made_for_verifier: bool | None = None
    """Whether the drafter was trained for this very verifier. None if it doesn't say."""
    near_ties: int = 0
    """Tokens where 16-bit rounding chose between two all but equal logits."""
    faults: tuple[str, ...] = ()
    prompts: int
    refused: int = 0
    """Conversations that were left out, from the first prompt that the template refused."""
    generated_tokens: int
    tokens_per_second: float | None = None
    tokens_per_second_without_drafter: float | None = None
    compute_dtype: str | None = None
    replay: Replay | None = None
    served: Served | None = None

    def require_sound(self) -> None:
        if self.faults:
            raise DraftcacheError(
                f"{len(self.faults):,} tokens differ from the verifier's: {self.faults[0]}.",
                "This verifier's output depends on how many tokens it reads at once. If the gaps "
                "are tiny, that is rounding; if not, measure the exported drafter in a server.",
            )
