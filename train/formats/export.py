"""`export` for a run: writes its drafter as a server's checkpoint."""

import json

import msgspec
import safetensors.torch

from ...core.errors import DraftcacheError, UsageError
from ...core.manifest import MANIFEST, claim
from ...core.records import Checksums, damage_in, fingerprint
from ...core.store import Location, Store
from ..drafters import drafter_class
from ..run.folder import Run
from ..run.manifest import CARD, CHECKSUMS, CONFIG, WEIGHTS, RunExportManifest
from . import RUN_FORMATS, run_formats
from .base import Format, Trained
from .card import model_card

_FILES_THAT_SERVERS_LOAD = ("*.safetensors", "*.safetensors.index.json", "*.bin", "*.pt")


class RunExport(msgspec.Struct, frozen=True, kw_only=True):
    out: str
    format: str
    drafter: str
    step: int
    commands: dict[str, str]
    """How to start each server that reads this format."""
    caveats: list[str]
    """What a server would ignore or change without saying so."""


def export_run(run: Location, out: Location, format: str, *, overwrite: bool = False) -> RunExport:
    """Write a run's newest checkpoint in a format that servers read."""
    if format not in RUN_FORMATS:
        raise UsageError(
            f"A run can't be exported as {format!r}.", f"Use --format {' or '.join(RUN_FORMATS)}."
        )
    opened, store = Run(Store(run)), Store(out)
    saved, step = opened.drafter()
    trained = Trained(
        drafter_class(saved.drafter).restored(saved.config, saved.tensors),
        opened.manifest.verifier,
        json.loads(opened.verifier_files()[CONFIG]).get("architectures") or [],
        opened.manifest.own_ends,
    )
    chosen = _format_for(saved.drafter, format, trained)
    config = chosen.write_config(trained)
    manifest = RunExportManifest(
        layout=format,
        source=str(opened.store),
        drafter=saved.drafter,
        step=step,
        weights=saved.fingerprint(),
        config=fingerprint(config),
    )
    _check_holds_no_other_model(store)
    claim(store, manifest, overwrite=overwrite)
    if not store.exists(CARD):  # People edit the card, so it has no checksum.
        store.write(CARD, model_card(chosen, trained, opened.manifest, step).encode())
    if damage_in(store, CHECKSUMS):
        weights = safetensors.torch.save(chosen.write_tensors(trained), metadata={"format": "pt"})
        # The config comes second: a server that finds it finds whole weights too.
        files = {WEIGHTS: weights, CONFIG: json.dumps(config, indent=2).encode() + b"\n"}
        Checksums.commit(store, CHECKSUMS, files)
    folder = str(store.folder.absolute() if store.folder else store)
    return RunExport(
        out=str(store),
        format=format,
        drafter=saved.drafter,
        step=step,
        commands=chosen.serve_commands(trained, folder),
        caveats=list(chosen.caveats(trained)),
    )


def _format_for(drafter: str, name: str, trained: Trained) -> Format:
    formats = {each.name: each for each in run_formats() if each.drafter == drafter}
    refusal = formats[name].refusal(trained) if name in formats else "it has no place for one"
    if refusal is None:
        return formats[name]
    others = [other for other, each in formats.items() if each.refusal(trained) is None]
    raise DraftcacheError(
        f"The {name} format can't hold this {drafter} drafter: {refusal}.",
        f"Use --format {others[0]}."
        if others
        else "No format can. `draftcache eval` still runs it; to serve one, train another.",
    )


def _check_holds_no_other_model(store: Store) -> None:
    """Not even --overwrite may mix the drafter into one, or replace one."""
    found = store.glob(*_FILES_THAT_SERVERS_LOAD)
    others = [name for name in found if not (name == WEIGHTS and store.exists(MANIFEST))]
    if others:
        raise DraftcacheError(
            f"{store} holds {others[0]}, which belongs to another model.",
            "Give --out a folder of its own.",
        )
