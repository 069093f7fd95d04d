"""The settings of a run: from its options, its caches, and the run that is being resumed."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import torch
from msgspec.structs import replace

from ..cache import Cache
from ..cache.format.manifest import CacheManifest
from ..core.devices import compute_dtype, name_of
from ..core.drafters import DEFAULT_DRAFTER
from ..core.errors import DraftcacheError, UsageError
from ..core.manifest import differences
from ..core.store import Location, Store
from .data import Corpus
from .distributed import Ranks
from .drafters.build import check_agrees, config_for, is_overridden
from .drafters.saved import SavedDrafter
from .formats.load import open_run, open_to_tune
from .options import DEFAULT_EPOCHS, Hyperparameters, TrainOptions
from .run.folder import Run
from .run.manifest import RunManifest

# The hyperparameters that are named otherwise than their options.
_SET_BY = {"batches_a_step": "accumulate", "precision": "compute_dtype"}
_LENGTH = ("epochs", "max_steps")
_SHAPE = (
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rope_parameters",
)
_LARGEST_BATCH = 16_384


class RunPlan(NamedTuple):
    corpus: Corpus
    """A held-out cache comes last in it."""
    init: SavedDrafter | None
    manifest: RunManifest
    """A new run's lacks what is slow to find: its steps, own ends and draft vocabulary's size."""
    resumes: bool
    init_run: Run | None
    """If --init names a run, whose held-out samples are then known."""
    passes: int
    """The fewest to cut a batch into: above 1 if a run resumes with a smaller --batch-tokens."""


def plan_run(
    locations: Sequence[Location],
    out: Store,
    options: TrainOptions,
    ranks: Ranks,
    begun: RunManifest | None = None,
    *,
    overwrite: bool = False,
) -> RunPlan:
    """An option that is left out is as in the run `begun`, or with `overwrite` is the default."""
    kept = None if overwrite else begun
    caches = {str(Store(each)): CacheManifest.read(Store(each)) for each in locations}
    first = next(iter(caches.values()))
    init, init_run = None, open_run(options.init) if options.init else None
    if options.init:
        layers = options.layers or (kept.drafter_config.taps if kept else None)
        init = open_to_tune(options.init, first.verifier, layers)
        check_agrees(options, init)
    earlier = kept or init
    drafter = options.drafter or (earlier.drafter if earlier else _made_for(caches))
    config = init.config if init else None
    if kept and kept.drafter == drafter:
        config = kept.drafter_config
    taps = options.layers or (config.taps if config else first.drafters.get(drafter))
    scored_on = options.held_out_cache or (kept.held_out_location if kept else None)
    if scored_on and "held_out" in options.given():
        raise UsageError("--held-out-cache takes the place of --held-out.", "Give one of them.")
    corpus = Corpus([*locations, *filter(None, [scored_on])], taps, ranks.device)
    count = len(locations)
    is_tuning, rank_count = (
        bool(init and init.drafter == drafter),
        options.ranks or ranks.world_size,
    )
    hyperparameters = _hyperparameters(options, corpus, rank_count, kept, is_tuning)
    wanted = RunManifest(
        drafter=drafter,
        config=msgspec.to_builtins(config_for(drafter, options, corpus, config)),
        recipe=msgspec.to_builtins(hyperparameters),
        steps=0,
        init=init.fingerprint() if init else kept.init if kept else None,
        own_ends=(),
        caches=_known_as(corpus.caches[:count], begun.caches if begun else ()),
        cache_locations=tuple(corpus.names[:count]),
        held_out_cache=corpus.fingerprints[-1] if scored_on else None,
        held_out_location=corpus.names[-1] if scored_on else None,
        verifier=corpus.verifier,
        template=corpus.template,
    )
    if begun and not overwrite:
        refuse_changes(out, begun, _as_long_as(begun, wanted))
        passes = -(-hyperparameters.batch_tokens // (options.batch_tokens or 2**62))
        recipe = begun.recipe | {name: wanted.recipe[name] for name in _LENGTH}
        return RunPlan(
            corpus,
            init,
            replace(begun, recipe=recipe),
            resumes=True,
            init_run=init_run,
            passes=passes,
        )
    if begun and not _changes(begun, _as_it_would_have_begun(begun, wanted, options)):
        return RunPlan(corpus, init, begun, resumes=True, init_run=init_run, passes=1)
    wanted = replace(wanted, caches=corpus.fingerprints[:count])
    return RunPlan(corpus, init, wanted, resumes=False, init_run=init_run, passes=1)


def refuse_changes(out: Store, begun: RunManifest, wanted: RunManifest) -> None:
    if changes := _changes(begun, wanted):
        raise DraftcacheError(
            f"{out} was made with other inputs: {'; '.join(changes)}.",
            "Choose another --out, or add --overwrite to replace it.",
        )


def _as_long_as(begun: RunManifest, wanted: RunManifest) -> RunManifest:
    """The length is judged later, since a run can be extended."""
    return replace(wanted, recipe=wanted.recipe | {name: begun.recipe[name] for name in _LENGTH})


def _as_it_would_have_begun(
    begun: RunManifest, wanted: RunManifest, options: TrainOptions
) -> RunManifest:
    """So that --overwrite spares the same command's run, on other ranks or from another release."""
    stored, config = begun.hyperparameters, wanted.config
    names = ["decay_share", "sampling_version"]
    if _is_accumulate_of(stored, options.accumulate):
        names.append("batches_a_step")
    if stored.sampling_version == 1:  # These defaults have changed since.
        names += (
            []
            if options.batch_tokens or stored.batch_tokens <= _LARGEST_BATCH
            else ["batch_tokens"]
        )
        config = config | {n: begun.config[n] for n in _SHAPE if not is_overridden(n, options)}
    recipe = wanted.recipe | {name: getattr(stored, name) for name in names}
    return replace(wanted, recipe=recipe, config=config)


def _known_as(caches: list[Cache], recorded: tuple[str, ...]) -> tuple[str, ...]:
    """What a run recorded of its caches, if these are they. Otherwise their fingerprints."""
    are_they = len(recorded) == len(caches) and all(map(Cache.is_known_as, caches, recorded))
    return recorded if are_they else tuple(cache.fingerprint for cache in caches)


def _made_for(caches: dict[str, CacheManifest]) -> str:
    made_for = {name: next(iter(each.drafters), DEFAULT_DRAFTER) for name, each in caches.items()}
    drafter, *others = set(made_for.values())
    if others:
        listed = ", ".join(f"{name} for {each}" for name, each in made_for.items())
        raise UsageError(
            f"The caches were made for different drafters: {listed}.", "Choose one with --drafter."
        )
    return drafter


def asked_for(
    options: TrainOptions, hidden_size: int, device: torch.device, ranks: int, is_tuning: bool
) -> Hyperparameters:
    # Wider drafters need smaller updates, and larger batches to pay for Muon's own arithmetic.
    rate = min(4 / hidden_size, 0.01) / (1 if options.optimizer == "muon" else 4)
    return Hyperparameters(
        loss=options.loss,
        train_head=options.train_head,
        draft_vocab=options.draft_vocab,
        epochs=options.epochs or (None if options.max_steps else DEFAULT_EPOCHS),
        max_steps=options.max_steps,
        batch_tokens=options.batch_tokens or min(max(4 * hidden_size, 1024), _LARGEST_BATCH),
        batches_a_step=options.accumulate * ranks,
        accumulate=options.accumulate,
        optimizer=options.optimizer,
        learning_rate=options.learning_rate or (rate / 10 if is_tuning else rate),
        held_out=options.held_out,
        seed=options.seed,
        precision=name_of(compute_dtype(device, asked=options.compute_dtype)),
    )


def _hyperparameters(
    options: TrainOptions, corpus: Corpus, ranks: int, kept: RunManifest | None, is_tuning: bool
) -> Hyperparameters:
    asked = asked_for(options, corpus.verifier.hidden_size, corpus.device, ranks, is_tuning)
    if kept is None:
        return asked
    stored, given = kept.hyperparameters, options.given()
    stated = options.named_values().keys() & {*_LENGTH} if given & {*_LENGTH} else ()
    if any(getattr(asked, name) != getattr(stored, name) for name in stated):
        given |= {*_LENGTH}  # Or the other would still hold it back.
    if _keeps_the_steps(options, ranks, stored):
        given -= {"batch_tokens", "accumulate"}
    values = msgspec.structs.asdict(asked)
    return replace(stored, **{n: v for n, v in values.items() if _SET_BY.get(n, n) in given})


def _keeps_the_steps(options: TrainOptions, ranks: int, stored: Hyperparameters) -> bool:
    """Whether the options only share the run's steps among other ranks, or smaller passes."""
    tokens, accumulate = options.batch_tokens or stored.batch_tokens, options.accumulate
    if tokens * accumulate * ranks == stored.batch_tokens * stored.batches_a_step:
        return True
    is_as_begun = "accumulate" not in options.given() or _is_accumulate_of(stored, accumulate)
    return tokens <= stored.batch_tokens and is_as_begun


def _is_accumulate_of(stored: Hyperparameters, accumulate: int) -> bool:
    """Version 1 stored only its product with the ranks."""
    return (
        accumulate == stored.accumulate
        if stored.accumulate
        else not stored.batches_a_step % accumulate
    )


def _changes(begun: RunManifest, wanted: RunManifest) -> list[str]:
    """In words, with each hyperparameter called by its flag."""

    def flag(name: str) -> str:
        times = " times the ranks" if name == "batches_a_step" else ""
        return f"--{_SET_BY.get(name, name).replace('_', '-')}{times}"

    def comparable(run: RunManifest) -> RunManifest:
        settings = msgspec.to_builtins(run.hyperparameters)
        by_flag = {flag(name): value for name, value in settings.items() if name != "accumulate"}
        return replace(run, config=msgspec.to_builtins(run.drafter_config), recipe=by_flag)

    found = differences(comparable(begun), comparable(wanted))
    return [each.removeprefix("recipe.") for each in found]
