"""What the cache's writer asks of an engine."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray
from torch import Tensor

from ...core.errors import UsageError
from ..verifier import VerifierInfo, VerifierWeights


class Segment(NamedTuple):
    """Tokens that continue `parent`: the index of an earlier segment, or None at a root."""

    tokens: NDArray[Any]
    parent: int | None


@dataclass(frozen=True)
class Failure:
    """Stands in for a segment's states. Another attempt may succeed."""

    reason: str


Result = tuple[int, Tensor | Failure]


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    device: str | None = None
    stored_dtype: str = "bfloat16"
    compute_dtype: str | None = None
    batch_tokens: int | None = None
    engine_args: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False


class Engine(Protocol):
    def weights(self) -> VerifierWeights: ...

    def check(self, tokens: NDArray[Any]) -> None:
        """Raise unless `weights().logits(final)` gives the model's own logits on this sample."""

    def states(self, segments: Sequence[Segment]) -> Iterator[Result]:
        """Each segment's index once, in any order, with its states or a failure.

        States are [tokens, taps + 1, H] with `final` last, on the CPU, in the dtype that they
        were computed in. They stay valid after the next result is taken.
        """

    def close(self) -> None: ...


def refuse_arguments(given: Mapping[str, Any], reserved: Iterable[str]) -> None:
    """These would run another model, or run it in another way, than the manifest says."""
    for name in reserved:
        if name in given:
            raise UsageError(
                f"--engine-arg can't set {name}.",
                "Use --model, --device, --compute-dtype or --trust-remote-code. "
                "To change the model's config, give --model an edited copy.",
            )


def open_engine(
    name: str, verifier: VerifierInfo, layers: Sequence[int], settings: EngineSettings
) -> Engine:
    """Load the verifier. `layers` are the taps, in ascending order."""
    if not layers or list(layers) != sorted(set(layers) & set(range(verifier.num_layers))):
        raise UsageError(
            f"{verifier.model} can't be tapped at {list(layers)}.",
            f"Give --layers distinct ids from 0 to {verifier.num_layers - 1}, in ascending order.",
        )
    if name == "torch":
        from .torch_engine import TorchEngine

        return TorchEngine(verifier, layers, settings)
    if name == "vllm":
        from .vllm_engine import VllmEngine

        return VllmEngine(verifier, layers, settings)
    raise UsageError(f"There is no engine named {name!r}.", "Use torch or vllm.")
