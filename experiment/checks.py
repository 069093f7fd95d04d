"""The rest of the checking, which takes the verifier's config and tokenizer."""

import os
from typing import NamedTuple

from ..cache.cluster.resources import check_device
from ..cache.engines import ENGINES
from ..core.devices import pick_device
from ..core.drafters import DEFAULT_DRAFTER
from ..core.errors import UsageError
from ..core.manifest import kind_of
from ..core.store import Store
from ..prep.row_stream import open_rows
from ..prep.selection.recipe import find_recipe, read_recipe
from ..prep.templates.spec import overridden, template_spec
from ..train.drafters.build import check_agrees
from ..train.drafters.saved import SavedDrafter
from ..train.eval.evaluate import check_usage
from ..train.forecast import Foreseen, outline_run
from ..train.formats.base import Trained
from ..train.formats.export import format_for
from ..train.formats.load import open_drafter
from ..train.trackers import chosen_trackers
from ..verifier.describe import describe_verifier
from ..verifier.files import resolve_model
from ..verifier.info import VerifierInfo
from ..verifier.taps import checked_taps, default_taps
from ..verifier.tokenizer import load_tokenizer, tokenizer_to_files
from .file import Experiment, Training


class Drafting(NamedTuple):
    """What a [[train]] comes to."""

    drafter: str
    outline: Trained

    @property
    def taps(self) -> tuple[int, ...]:
        taps: tuple[int, ...] = self.outline.drafter.config.taps
        return taps


class Checked(NamedTuple):
    verifier: VerifierInfo
    drafting: dict[str, Drafting]
    taps: dict[str, tuple[int, ...]]
    """All that the cache must hold, by the table that asks for them."""


def check(experiment: Experiment) -> Checked:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError(
            "`run` is one process, and was started as one of several.",
            "Start it plainly, and give a [[train]] the key ranks for it to use that many GPUs.",
        )
    top, tables, prepare = experiment.top, experiment.tables, experiment.prepare
    _check_sources(experiment)
    with top.blaming("model"):
        model, trust = resolve_model(experiment.model), prepare.trust_remote_code
        # Only a drafter to start from needs the verifier's fingerprint, which reads its weights.
        identify = any(each.options.init and not each.follows for each in experiment.trainings)
        verifier, files = describe_verifier(model, trust, identify=identify)
        tokenizer = load_tokenizer(model, trust_remote_code=trust)
    with tables["prepare"].blaming():
        template = template_spec(
            tokenizer, model, chat_template=prepare.chat_template, arguments=prepare.template_args
        )
    files |= tokenizer_to_files(tokenizer, template.text)
    drafting: dict[str, Drafting] = {}
    for training in experiment.trainings:
        with training.table.blaming():
            drafting[training.name] = _drafting(training, drafting, verifier, files)
    taps = {each.table.label: drafting[each.name].taps for each in experiment.trainings}
    with tables["extract"].blaming():
        taps["[extract]"] = _check_extract(experiment, verifier, taps)
    with tables["eval"].blaming():
        overridden(template, experiment.eval.chat_template, experiment.eval.template_args)
        _check_eval(experiment, drafting)
    if export := experiment.export:
        with tables["export"].blaming():
            for drafter, outline in drafting.values():
                format_for(drafter, export.format, outline)
    return Checked(verifier, drafting, taps)


def _check_sources(experiment: Experiment) -> None:
    if experiment.recipe:
        with experiment.top.blaming("recipe"):
            read_recipe(find_recipe(experiment.recipe))
        return
    with experiment.top.blaming("sources"):
        select = experiment.select
        open_rows(experiment.sources, type(select)(split=select.split, revision=select.revision))
    with experiment.tables["select"].blaming():
        open_rows(experiment.sources, select).refuse_as_source(experiment.selected)
    if experiment.regenerate and not experiment.regenerate.endpoint:
        with experiment.tables["regenerate"].blaming():
            pick_device(experiment.regenerate.device)


def _drafting(
    training: Training,
    earlier: dict[str, Drafting],
    verifier: VerifierInfo,
    files: dict[str, bytes],
) -> Drafting:
    options, init = training.options, None
    pick_device(options.device)
    chosen_trackers(options)
    if training.follows:
        followed = earlier[training.follows]
        init = SavedDrafter(followed.drafter, followed.outline.drafter.config, {})
    elif options.init:
        init = open_drafter(options.init, verifier, options.layers)
    if init:
        check_agrees(options, init)
    if options.held_out_cache:
        kind_of(Store(options.held_out_cache))
    drafter = options.drafter or (init.drafter if init else DEFAULT_DRAFTER)
    taps = init.config.taps if init else default_taps(drafter, verifier.num_layers)
    if options.layers is not None:
        taps = checked_taps(options.layers, verifier.num_layers)
    cache = Foreseen(verifier, taps, files)
    return Drafting(drafter, outline_run(drafter, options, cache, init.config if init else None))


def _check_extract(
    experiment: Experiment, verifier: VerifierInfo, needed: dict[str, tuple[int, ...]]
) -> tuple[int, ...]:
    """Returns the taps that [extract] keeps for drafters yet to come."""
    options, blocks = experiment.extract, verifier.num_layers
    spare = set(() if options.layers is None else checked_taps(options.layers, blocks))
    if "drafter" in options.given():
        spare.update(*(default_taps(name, blocks) for name in options.drafters))
    layers = sorted(spare.union(*needed.values()))
    ENGINES[options.engine].check(verifier, layers, options.engine_args)
    if options.ray is None:
        pick_device(options.device)
    else:
        check_device(options)
    if options.reuse:
        kind_of(Store(options.reuse))
    return tuple(sorted(spare))


def _check_eval(experiment: Experiment, drafting: dict[str, Drafting]) -> None:
    options, prompts = experiment.eval, experiment.prompts
    pick_device(options.device)
    check_usage(prompts or None, options, experiment.eval_selection)
    if prompts:
        open_rows(prompts, experiment.eval_selection)
    if options.cache and not Store(options.cache).is_same(Store(experiment.cache)):
        kind_of(Store(options.cache))
    for name, _, training, _ in experiment.trainings:
        if not (prompts or options.cache or training.held_out or training.held_out_cache):
            raise UsageError(
                f"{name} holds nothing out, so there is nothing to ask.", "Give prompts."
            )
        drafter = drafting[name].outline.drafter
        if (options.draft_tokens or 0) > (most := drafter.most_drafts or 2**62):
            raise UsageError(
                f"draft_tokens is more than {name} can draft.", f"Give at most {most}."
            )
