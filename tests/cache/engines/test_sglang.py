"""How a sample is put together from what SGLang's hook saved. tests/sglang runs the real one."""

import numpy as np
import pytest
import torch

from draftcache.cache.engines.sglang.engine import SglangEngine
from support.caches import fake_states

FIRST, SECOND = np.arange(10, 30), np.r_[10:22, 50:58]


@pytest.fixture
def engine():
    unstarted = object.__new__(SglangEngine)
    unstarted.row = (4, 64)
    return unstarted


def saved(prompt, *spans, slots=4):
    states = fake_states(prompt, slots)
    return [
        {
            "start": torch.tensor(start),
            "token_ids": torch.from_numpy(prompt[start:stop]),
            "hidden_states": states[start:stop],
        }
        for start, stop in spans
    ]


@pytest.mark.parametrize(
    "spans", [[(0, 20)], [(15, 20), (12, 15)], [(5, 20)], [(0, 8), (4, 6), (0, 16), (16, 20)]]
)
def test_chunks_and_a_cached_prefix_make_the_whole(engine, spans):
    engine.assemble(saved(FIRST, (0, 20)), FIRST)
    assert torch.equal(engine.assemble(saved(SECOND, *spans), SECOND), fake_states(SECOND))


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (saved(SECOND, (13, 20)), "position 0"),  # More was cached than the sample before shares.
        (saved(SECOND, (0, 8), (9, 20)), "position 8"),
        (saved(SECOND, (0, 19)), "position 19"),
        (saved(FIRST, (0, 20)), "other tokens"),
        (saved(SECOND, (0, 20), slots=1), "no taps"),
        (saved(SECOND, (0, 20), slots=3), "shape"),
        ([], "saw nothing"),
    ],
)
def test_every_position_must_be_accounted_for(engine, files, reason):
    engine.assemble(saved(FIRST, (0, 20)), FIRST)
    assert reason in engine.assemble(files, SECOND).reason
