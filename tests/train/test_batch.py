"""However a batch is shared or cut, the oracle is its samples laid plainly end to end."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from draftcache.cache import Packed, open_cache
from draftcache.cache.states import Fetcher
from draftcache.train.batch import Batch, without_repeats
from draftcache.train.data import Corpus
from draftcache.train.drafters.attention import attending
from draftcache.train.losses import Score
from draftcache.train.sampler import Planned
from support import tiny
from support.drafters import batch_of, gradients, random_drafter, sample, teacher_for
from support.runs import cache_of

SLIDING = {"sliding_window": 5}
DRAFTERS = [
    ("eagle3", {}),
    ("eagle3", SLIDING | {"layer_types": ["sliding_attention"]}),
    ("dflash", {}),
    ("dflash", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}),
]
# The last answer is written otherwise than those in the history, as Qwen3's is.
SPLITTING = tiny.CHATML.replace(
    "{{ message.content }}",
    "{% if loop.last and message.role == 'assistant' %}tea {% endif %}{{ message.content }}",
)


@st.composite
def branches(draw):
    """Samples that each begin like the one before, with states to match."""
    samples = []
    for number in range(draw(st.integers(2, 5))):
        own = sample(draw(st.text("01", min_size=4, max_size=14)) + "11", number)
        if samples:
            common = draw(st.integers(0, min(len(own.input_ids), len(samples[-1].input_ids))))
            for name in ("input_ids", "taps", "final"):
                getattr(own, name)[:common] = getattr(samples[-1], name)[:common]
            own.loss_mask[: draw(st.integers(0, max(common - 2, 0)))] = False
            own.input_ids[common : common + 1] = 90 + number
        else:
            own.input_ids.clamp_(max=89)
        samples.append(own)
    return samples


@pytest.mark.parametrize(("name", "changes"), DRAFTERS)
@settings(max_examples=12)
@given(samples=branches(), count=st.integers(1, 4), group=st.sampled_from([4, 96]))
def test_sharing_and_cutting_change_neither_loss_nor_gradient(name, changes, samples, count, group):
    drafter, plain = random_drafter(name, **changes), batch_of(*samples)
    teacher = teacher_for(drafter)
    expected = gradients(drafter, plain, teacher)

    lengths = torch.tensor([len(each.input_ids) for each in samples])
    whole = Packed([], lengths, *map(torch.cat, zip(*(x[2:] for x in samples), strict=True)))
    continues = [number > 0 for number in range(len(samples))]
    part, shared = without_repeats(whole, torch.arange(int(lengths.sum())), continues)
    drafter.zero_grad()
    score = Score.nothing(drafter.depth, torch.device("cpu"))
    with attending(drafter, queries_per_group=group):
        for piece in Batch.of([part], torch.float32, 0, shared).pieces(count, drafter.depth):
            (scored := drafter(piece, teacher)).loss.backward()
            score = score.plus(scored)
    found = {name: weight.grad for name, weight in drafter.trained_weights().items()}
    assert_close((score, found), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("codec", ["raw", "q4", "q2"])
def test_a_split_chats_history_is_read_and_held_once(tiny_verifier, tmp_path, monkeypatch, codec):
    turns = [turn for row in tiny.conversations(8) for turn in row["messages"][1:]]
    (tmp_path / "splitting.jinja").write_text(SPLITTING)
    flags = ("--chat-template", tmp_path / "splitting.jinja")
    rows = [{"messages": turns}]
    folder = cache_of(tmp_path / "data", rows, tiny_verifier, "--codec", codec, prepare=flags)
    cache, states, read = open_cache(folder), Fetcher.states, []

    def counted(self, wanted, *more):
        read.extend(segment.tokens for _, segments in wanted for segment in segments)
        return states(self, wanted, *more)

    with monkeypatch.context() as patch:
        patch.setattr(Fetcher, "states", counted)
        batch = Corpus([folder], None, torch.device("cpu")).batch(Planned(np.arange(len(cache))))
    prefixes = {tuple(x.input_ids[: n + 1].tolist()) for x in cache for n in range(len(x.final))}
    assert sum(read) == len(prefixes) < cache.lengths.sum() / 4
    assert len(batch.taps) <= len(prefixes) + 2 * len(cache)
    for number, each in enumerate(cache):
        last = int((batch.owners == number).nonzero()[-1])
        history = batch.ends[: last + 1] > last
        assert batch.input_ids[: last + 1][history].equal(each.input_ids)
        assert_close(batch.taps[: last + 1][history], each.taps)
    assert batch.loss_mask.sum() == cache.supervised.sum()


def test_anchors_are_drawn_for_each_sample_from_the_seed():
    samples = [sample("0" + "1" * length, length) for length in (40, 3, 20)]
    first, again, other = (batch_of(*samples, seed=seed).drawn(5) for seed in (1, 1, 2))
    assert first.anchors.tolist() == again.anchors.tolist() != other.anchors.tolist()
    assert first.anchors.tolist() == sorted({*first.anchors.tolist()})
    assert torch.isin(first.anchors, batch_of(*samples).anchors).all()
    assert first.owners[first.anchors].bincount().tolist() == [5, 2, 5]
    assert len(batch_of(*samples).drawn(5, by_sample=False).anchors) == 5
