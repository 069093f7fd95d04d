"""Reads any run or server's checkpoint as one of our drafters, exactly or not at all."""

from dataclasses import replace

import msgspec
from torch import Tensor

from ...core.console import warn
from ...core.errors import DraftcacheError
from ...core.manifest import MANIFEST
from ...core.store import Location, Store
from ...verifier.info import VerifierInfo
from ..drafters import drafter_class
from ..drafters.base import EMBEDDING, HEAD
from ..drafters.config import DrafterConfig
from ..drafters.saved import SavedDrafter
from ..run.folder import Run
from ..run.manifest import BASE, CONFIG
from . import run_formats
from .base import Format, renamed
from .files import CheckpointFiles
from .hf_config import Json, Key, Unreadable
from .vocabulary import read_vocabulary


def open_run(location: Location) -> Run | None:
    """None for a server's checkpoint. Any other stage's output is refused by name."""
    store = Store(location)
    is_checkpoint = store.exists(CONFIG) and not store.exists(BASE)
    return Run(store) if store.exists(MANIFEST) and not is_checkpoint else None


def open_drafter(location: Location, verifier: VerifierInfo) -> SavedDrafter:
    run = open_run(location)
    saved = run.drafter()[0] if run else read_checkpoint(location, verifier)
    saved.check_fits(verifier)
    return saved


def open_to_tune(location: Location, verifier: VerifierInfo) -> SavedDrafter:
    """What a run only borrowed from its verifier is borrowed anew, since this may be another."""
    saved, run = open_drafter(location, verifier), open_run(location)
    if run is None or run.manifest.verifier.is_same(verifier):
        return saved
    warn(f"{run.store} was trained for another verifier, {run.manifest.verifier.model}.")
    borrowed = {EMBEDDING, HEAD} - {*run.manifest.own_ends}
    return replace(saved, tensors={k: v for k, v in saved.tensors.items() if k not in borrowed})


def named_verifier(location: Location) -> str | None:
    """As `--model` takes it."""
    files = CheckpointFiles(location)
    config = files.config()
    name = Key("model", _format_of(config, files).VERIFIER_NAMES).read(config)
    revision = config.get("base_model_revision")
    return name and (f"{name}@{revision}" if revision else str(name))


def read_checkpoint(location: Location, verifier: VerifierInfo) -> SavedDrafter:
    files = CheckpointFiles(location)
    config = files.config()
    format = _format_of(config, files)
    try:
        shape = _drafter_config(format, config, verifier)
        return SavedDrafter(format.drafter, shape, _drafter_tensors(format, files, shape))
    except Unreadable as error:
        raise DraftcacheError(
            f"{files} can't be used with {verifier.model}: {error}.",
            "If its config.json is wrong, correct it; otherwise use another drafter.",
        ) from error


def _format_of(config: Json, files: CheckpointFiles) -> Format:
    formats = run_formats()
    mark = next((each.MARK for each in formats if config.get(each.MARK)), "")
    for format in formats:
        if mark == format.MARK and format.recognises(config):
            return format
    kind = config.get(mark or "architectures") or "a model with no architecture"
    drafters = " or ".join(dict.fromkeys(each.drafter for each in formats))
    raise DraftcacheError(
        f"{files} holds {kind}, which is not a drafter that draftcache reads.",
        f"Give a training run, or a checkpoint of {drafters}.",
    )


def _drafter_config(format: Format, config: Json, verifier: VerifierInfo) -> DrafterConfig:
    try:
        fields = format.read_config(config, verifier)
        return msgspec.convert(fields, drafter_class(format.drafter).config_class)
    except (msgspec.ValidationError, AttributeError, TypeError) as error:  # JSON of any shape.
        raise Unreadable(f"its config is not valid: {error}") from error


def _drafter_tensors(
    format: Format, files: CheckpointFiles, config: DrafterConfig
) -> dict[str, Tensor]:
    for name in format.UNSUPPORTED_FILES:
        if files.read(name) is not None:
            raise Unreadable(f"it has a {name}, which draftcache does not implement")
    stored = files.tensors()
    ours = {theirs: ours for ours, theirs in format.TENSORS.items()}
    tensors = renamed(stored, {**format.OTHER_TENSORS, **ours})
    if len(tensors) < len(stored):
        raise Unreadable("it holds a layer under two names")
    d2t, t2d = tensors.pop("d2t", None), tensors.pop("t2d", None)
    tensors = {
        name: each for name, each in tensors.items() if not name.endswith(format.IGNORED_TENSORS)
    }
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            raise Unreadable(f"its {name} is quantised")
        if not tensor.isfinite().all():
            raise Unreadable(f"its {name} is not finite")
    fc, taps = tensors.get("fc.weight"), list(config.taps)
    if fc is not None and fc.shape[-1] != len(taps) * config.hidden_size:
        count = fc.shape[-1] / config.hidden_size
        raise Unreadable(f"its fc reads {count:g} taps, and its layer ids come to {taps}")
    return tensors | read_vocabulary(d2t, t2d, config.draft_vocab_size, config.vocab_size)
