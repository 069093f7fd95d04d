"""Greedy acceptance length on a cache of the verifier's own answers, with no verifier to run.

While its drafts are accepted, a drafter reads just what it reads in training. So one pass gives
the draft from every anchor, and it only remains to walk from round to round. That is cheap enough
to score many drafters on the same text, which is what tells small differences from noise.
"""

import json
import sys

import numpy as np
import torch

from draftcache.cache import open_cache
from draftcache.train.batch import Batch
from draftcache.train.drafters import drafter_class
from draftcache.train.formats.load import open_drafter


@torch.inference_mode()
def replay(location, answers):
    """For each sample of the cache `answers`: its rounds, and the drafts accepted in them."""
    cache = open_cache(answers)
    saved = open_drafter(location, cache.manifest.verifier)
    kind = drafter_class(saved.drafter)
    drafter = kind.restored(saved.config, saved.tensors, cache.verifier_weights()).float()
    taps = [cache.manifest.layers.index(tap) for tap in saved.config.taps]
    samples = (cache.packed([number]) for number in range(len(cache)))
    batches = (
        Batch.of([each._replace(taps=each.taps[:, taps])], torch.float32) for each in samples
    )
    return [_rounds(drafter, batch) for batch in batches]


def acceptance_length(counts):
    rounds, accepted = map(sum, zip(*counts, strict=True))
    return 1 + accepted / rounds


def standard_error(counts, baseline):
    """Of the ratio of two drafters' lengths on the same samples, by the bootstrap."""
    picks = np.random.default_rng(0).integers(len(counts), size=(1000, len(counts)))
    ours, theirs = (np.array(each)[picks].sum(1) for each in (counts, baseline))
    return float(np.std((ours.sum(1) / ours[:, 0]) / (theirs.sum(1) / theirs[:, 0])))


def _rounds(drafter, batch):
    anchors, depth = batch.anchors, drafter.depth
    if not len(anchors):
        return 0, 0
    best = [drafter.logits_along(batch, some).numpy().argmax(-1) for some in anchors.split(128)]
    drafted = torch.from_numpy(np.concatenate(best))
    right = drafted == batch.input_ids[batch.rows_from(anchors + 1, depth)]
    runs = (right & batch.drafted_in_answer(anchors, depth)).cumprod(1).sum(1)
    rounds = accepted = next_anchor = 0
    for anchor, run in zip(anchors.tolist(), runs.tolist(), strict=True):
        if anchor >= next_anchor:
            rounds, accepted, next_anchor = rounds + 1, accepted + run, anchor + run + 1
    return rounds, accepted


if __name__ == "__main__":
    print(json.dumps(replay(*sys.argv[1:])))
