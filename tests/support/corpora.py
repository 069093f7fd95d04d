"""Public corpora, which tests and benchmarks read in place. docs/benchmarks.md lists them."""

import os
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
CORPORA = Path(os.environ.get("DRAFTCACHE_CORPORA", CHECKOUT.parent / "shared" / "data"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def corpus(name):
    path = CORPORA / name
    if not path.exists():
        pytest.skip(f"{name} is not in the folder that DRAFTCACHE_CORPORA names")
    return path
