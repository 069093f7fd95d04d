"""A run's folder: its manifest, its checkpoints, and reading them back."""

from ...core.errors import DraftcacheError
from ...core.manifest import kind_of
from ...core.store import Store

BASE = "base.json"
MANIFEST_COPY = "manifest.copy.json"


def holds_a_run(store: Store) -> bool:
    """Whatever has become of its manifest."""
    return bool(
        store.glob(
            MANIFEST_COPY, "checkpoints/step-*.weights.safetensors", "checkpoints/step-*-of-*/*/*"
        )
    )


def output_kind(store: Store) -> str:
    """As `kind_of`, but it knows a run that has lost its manifest too."""
    try:
        return kind_of(store)
    except DraftcacheError:
        if holds_a_run(store):
            return "run"
        raise
