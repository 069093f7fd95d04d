import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from draftcache.train.data import Sampler, frequent_tokens
from draftcache.train.options import Hyperparameters


def schedule_of(lengths, **changes):
    settings = {
        "loss": "kl",
        "train_head": False,
        "epochs": 3,
        "max_steps": None,
        "batch_tokens": 40,
        "batches_a_step": 1,
        "optimizer": "muon",
        "learning_rate": 1e-3,
        "held_out": 0.0,
        "seed": 0,
        "precision": "float32",
        "draft_vocab": None,
    }
    return Sampler(
        np.arange(len(lengths)), np.array(lengths), Hyperparameters(**settings | changes)
    )


def listed(sampler, steps_done=0):
    return [(each.samples.tolist(), each.seed) for each in sampler.batches(steps_done)]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30), st.integers(1, 3), st.data())
def test_each_epoch_packs_each_sample_once_and_any_step_can_be_resumed(lengths, width, data):
    sampler = schedule_of(lengths, batches_a_step=width)
    batches = listed(sampler)
    assert len(batches) == sampler.steps * width
    assert sorted(n for batch, _ in batches for n in batch) == sorted([*range(len(lengths))] * 3)
    assert all(len(batch) == 1 or sum(lengths[n] for n in batch) <= 40 for batch, _ in batches)
    done = data.draw(st.integers(0, sampler.steps))
    assert listed(sampler, done) == batches[done * width :]


def test_max_steps_takes_as_many_epochs_as_it_needs_unless_they_are_given():
    assert schedule_of([40] * 4, epochs=None, max_steps=10).epoch_ends == [4, 8, 10]
    assert schedule_of([40] * 4, epochs=2, max_steps=10).epoch_ends == [4, 8]


def test_the_order_changes_with_the_seed_and_the_epoch():
    first, other = ([b for b, _ in listed(schedule_of([40] * 9, seed=seed))] for seed in (0, 1))
    assert first != other
    assert first[:9] != first[9:18]


def test_the_draft_vocabulary_is_the_frequent_tokens_in_id_order():
    counts = np.array([0, 5, 0, 0, 9, 5, 1])
    assert frequent_tokens(counts, 2).tolist() == [1, 4]
    assert frequent_tokens(counts, 5).tolist() == [0, 1, 4, 5, 6]


def test_the_draft_vocabulary_grows_with_the_tokens_that_are_seen_often():
    counts = (np.where(np.arange(50_000) < often, 10, 9) for often in (100, 12_801, 40_000))
    assert [len(frequent_tokens(each, None)) for each in counts] == [8192, 12_800, 32_000]
