"""All that a run will do, worked out before any weight exists. --dry-run stops here."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ..core.console import note, warn
from ..core.errors import DamageError, DraftcacheError
from ..core.parallel import ordered_map
from ..core.store import Store
from .data import READS_AT_ONCE, Corpus, count_tokens, frequent_tokens
from .distributed import Ranks
from .drafters import drafter_class
from .drafters.build import outline_of
from .held_out.split import Split, split_as_version1, split_by_last_cache, split_by_share
from .memory import Footprint
from .plan import RunPlan
from .run.base import BaseFiles
from .run.manifest import RunManifest
from .sampler import Numbers, Packer, Planned, Sampler


class Work(NamedTuple):
    manifest: RunManifest
    """A new run's lacks only its own ends."""
    corpus: Corpus
    samples: Numbers
    split: Split
    sampler: Sampler
    held_out_batches: list[Planned]
    vocabulary: Tensor | None
    """None if it comes with --init."""
    footprint: Footprint


def work_out(plan: RunPlan, store: Store, ranks: Ranks, planned_ranks: int) -> Work:
    manifest, corpus, settings = plan.manifest, plan.corpus, plan.manifest.hyperparameters
    with ranks.all_or_none():
        ours = _split(plan, store) if ranks.is_main else None
    (split,) = filter(None, ranks.gather(ours))
    samples = split.training(corpus)
    if ranks.is_main:
        _remark_on(split, manifest)
    if not len(samples):
        raise DraftcacheError(
            "Every conversation is in --held-out-cache too, so nothing is left to train on.",
            "Give it a cache of other conversations.",
        )
    corpus.check_has_drafts(samples)

    vocabulary = None if manifest.init else _vocabulary(plan, store, samples, ranks)
    if vocabulary is not None and not plan.resumes:
        manifest = replace(manifest, config=manifest.config | {"draft_vocab_size": len(vocabulary)})
        drafter_class(manifest.drafter).config_class.checked(manifest.config)
    outline = outline_of(manifest.drafter, manifest.drafter_config, train_head=settings.train_head)

    def packer(some: Numbers) -> Packer:
        return Packer(some, corpus.sizes, outline.most_anchors, settings)

    sampler = Sampler(packer(samples), outline.depth, settings)
    # A chat's turns lie together in either order. Version 1's anchors depend on its own.
    scored = np.sort(split.held_out) if settings.sampling_version > 1 else split.held_out
    lengths, device = corpus.sizes.tokens[samples], ranks.device
    footprint = Footprint(
        drafter=outline,
        settings=settings,
        ranks=planned_ranks,
        gpu_bytes=torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None,
        state_bytes=corpus.dtype.itemsize,
        sample_tokens=int(np.average(lengths, weights=lengths)),
        longest_sample=min(int(lengths.max()), sampler.most_tokens),
        batch_tokens=sampler.most_tokens,
        batch_anchors=sampler.most_anchors,
        fewest_passes=plan.passes,
    )
    held_out_batches = packer(scored).batches() if len(scored) else []
    manifest = replace(manifest, steps=sampler.steps)
    return Work(manifest, corpus, samples, split, sampler, held_out_batches, vocabulary, footprint)


def _split(plan: RunPlan, store: Store) -> Split:
    """A run keeps the one that it was begun with."""
    corpus, settings, base = plan.corpus, plan.manifest.hyperparameters, BaseFiles(store)
    with suppress(DamageError):
        if plan.resumes and (left_out := base.left_out()) is not None:
            stored = base.held_out()
            numbers = np.array([each.number for each in stored], np.int64)
            if list(ordered_map(corpus.id_of, numbers, READS_AT_ONCE)) != [x.id for x in stored]:
                raise DraftcacheError(
                    "The run's held-out samples are not in their places in these caches.",
                    "Give the caches that it was begun with, or choose another --out.",
                )
            groups = np.array([each.group for each in stored], np.int64)
            return Split(numbers, groups, np.array(left_out, np.int64))
    if plan.manifest.held_out_cache:
        return split_by_last_cache(corpus)
    if settings.sampling_version == 1:
        return split_as_version1(corpus, settings.held_out)
    return split_by_share(corpus, settings.held_out, plan.init_run)


def _remark_on(split: Split, manifest: RunManifest) -> None:
    if len(split.left_out):
        note(
            f"{len(split.left_out):,} samples are neither trained on nor scored, "
            "since their conversations would otherwise be on both sides."
        )
    if manifest.hyperparameters.held_out and not len(split.held_out):
        warn("Nothing can be held out: every conversation is a part of one that is trained on.")


def _vocabulary(plan: RunPlan, store: Store, samples: Numbers, ranks: Ranks) -> Tensor:
    manifest = plan.manifest
    size, whole = manifest.hyperparameters.draft_vocab, manifest.verifier.vocab_size
    if plan.resumes:
        size = manifest.drafter_config.draft_vocab_size
    if size >= whole if size else not drafter_class(manifest.drafter).narrows_vocabulary:
        return torch.arange(whole)
    offsets = None
    if plan.resumes:  # Its own, which saves counting every token again.
        with suppress(DamageError):
            offsets = BaseFiles(store).frozen()["d2t"]
    if ranks.most(offsets is None) == [1] or offsets is None:
        return frequent_tokens(count_tokens(plan.corpus, samples, ranks), size)
    return offsets + torch.arange(len(offsets))
