import numpy as np

from draftcache.train.data import frequent_tokens


def test_the_draft_vocabulary_is_the_frequent_tokens_in_id_order():
    counts = np.array([0, 5, 0, 0, 9, 5, 1])
    assert frequent_tokens(counts, 2).tolist() == [1, 4]
    assert frequent_tokens(counts, 5).tolist() == [0, 1, 4, 5, 6]


def test_the_draft_vocabulary_grows_with_the_tokens_that_are_seen_often():
    counts = (np.where(np.arange(50_000) < often, 10, 9) for often in (100, 12_801, 40_000))
    assert [len(frequent_tokens(each, None)) for each in counts] == [8192, 12_800, 32_000]
