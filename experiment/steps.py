"""The experiment as a list of calls to the stages' own functions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from ..cache import ExtractOptions, extract, open_cache
from ..cache.format.manifest import CacheManifest
from ..core.console import note
from ..core.manifest import MANIFEST
from ..core.records import checksum, fingerprint
from ..core.store import Store, atomic_file
from ..prep import prepare, regenerate, reproduce, select
from ..prep.row_stream import open_rows
from ..prep.rows import Counts
from ..train import evaluate, export_run
from ..train.formats.export import format_for
from ..train.run.checkpoints import record_names, saved_steps
from ..train.run.manifest import RunManifest
from ..verifier.taps import default_taps
from .checks import Checked
from .file import Experiment, Training
from .ranks import train_on_ranks

# Keys that change how a stage works, and not what it makes. The stage has the last word.
_ANYWHERE = ("device", "trust_remote_code", "strict")
HARMLESS = {
    "regenerate": ("endpoint", "concurrency", "api_key_env", "retries", "timeout"),
    "prepare": ("workers",),
    "extract": (
        *("batch_tokens", "engine_args", "ray", "ray_workers", "ray_gpus", "reuse"),
        *("drafter", "layers"),  # Judged by whether the cache has the taps.
    ),
    "train": ("name", "ranks", "save_every", "eval_every", "tensorboard", "wandb", "mlflow"),
}


@dataclass(frozen=True)
class Step:
    stage: str
    out: str
    settings: dict[str, Any]
    after: tuple[str, ...]
    """The labels of the steps whose outputs it reads."""
    run: Callable[[bool], object]
    """Takes whether it may overwrite."""
    name: str = ""
    """That of its [[train]]."""
    inputs: Callable[[], str] | None = None
    """A fingerprint, if it may be passed over while that stays. Others check themselves."""
    lacks: list[str] = field(default_factory=list)
    """What its output would have to be made again for, though its own keys are as they were."""

    @property
    def label(self) -> str:
        return f"{self.stage} {self.name}".strip()

    @property
    def has_output(self) -> bool:
        store = Store(self.out)
        return bool(store.folder and store.folder.is_file()) or store.exists(MANIFEST)


def steps_of(experiment: Experiment, checked: Checked) -> list[Step]:
    steps = [*_data_steps(experiment), _extract(experiment, checked)]
    makers = (_train, _eval, *([_export] if experiment.export else []))
    return steps + [make(experiment, checked, x) for make in makers for x in experiment.trainings]


def extract_options(experiment: Experiment, checked: Checked) -> tuple[ExtractOptions, list[str]]:
    """With a begun cache's own taps if they will do. Then a phrase for each that it lacks."""
    drafters = tuple(dict.fromkeys(each.drafter for each in checked.drafting.values()))
    wanted, lacks = {tap for taps in checked.taps.values() for tap in taps}, []
    if (store := Store(experiment.cache)).exists(MANIFEST):
        held = set((begun := CacheManifest.read(store)).layers)
        lacks = [
            f"{label} needs layers {sorted({*taps} - held)}, which the cache lacks"
            for label, taps in checked.taps.items()
            if {*taps} - held
        ]
        if not lacks:
            wanted, drafters = held, tuple(begun.drafters) or drafters
    usual = {tap for name in drafters for tap in default_taps(name, checked.verifier.num_layers)}
    layers = None if wanted == usual else sorted(wanted)
    return experiment.extract.with_values(drafter=drafters, layers=layers), lacks


def _decisive(experiment: Experiment, stage: str, *top: str) -> dict[str, Any]:
    above = {key: value for key, value in experiment.top.decisive(()).items() if key in top}
    return above | experiment.tables[stage].decisive({*_ANYWHERE, *HARMLESS.get(stage, ())})


def _told(counts: Counts) -> None:
    note("\n".join(counts.lines()))


def _data_steps(it: Experiment) -> Iterator[Step]:
    def choose(overwrite: bool) -> None:
        if it.recipe:
            _told(reproduce(it.recipe, it.selected, source=it.sources, overwrite=overwrite))
        else:
            _told(select(it.sources, it.selected, it.select, overwrite=overwrite))

    def render(overwrite: bool) -> None:
        done = prepare(it.conversations, it.prepared, it.prepare, overwrite=overwrite)
        note("\n".join([*done.lines(), *done.sample_lines(done.max_length)]))

    yield Step("select", str(it.selected), _decisive(it, "select", "sources", "recipe"), (), choose)
    if asking := it.regenerate:
        yield Step(
            "regenerate",
            str(it.conversations),
            _decisive(it, "regenerate", "model"),
            ("select",),
            lambda anew: _told(regenerate(it.selected, it.conversations, asking, overwrite=anew)),
        )
    settings = _decisive(it, "prepare", "model") | ({"[regenerate]": "given"} if asking else {})
    yield Step("prepare", str(it.prepared), settings, ("select", "regenerate"), render)


def _extract(it: Experiment, checked: Checked) -> Step:
    options, lacks = extract_options(it, checked)
    return Step(
        "extract",
        it.cache,
        _decisive(it, "extract"),
        ("prepare",),
        lambda overwrite: extract(it.prepared, it.cache, options, overwrite=overwrite),
        lacks=lacks,
    )


def _train(it: Experiment, checked: Checked, training: Training) -> Step:
    name, table, options, follows = training
    out, (drafter, _) = it.run_of(name), (drafting := checked.drafting[name])
    options = options.with_values(drafter=drafter, layers=drafting.taps)

    def inputs() -> str:
        """Not the cache's own fingerprint: its other taps are nothing to a finished run."""
        cache, store = CacheManifest.read(Store(it.cache)), Store(out)
        is_whole = RunManifest.read(store).steps in saved_steps(store)
        states = cache.prepared, cache.verifier.identity, cache.dtype, cache.lossy_codecs
        config = msgspec.to_builtins(drafting.outline.drafter.config)
        return fingerprint([states, config, is_whole, follows and _weights(it.run_of(follows))])

    return Step(
        "train",
        str(out),
        table.decisive({*_ANYWHERE, *HARMLESS["train"]}),
        ("extract", f"train {follows}"),
        lambda overwrite: train_on_ranks(it.cache, str(out), options, overwrite=overwrite),
        name,
        inputs,
    )


def _eval(it: Experiment, checked: Checked, training: Training) -> Step:
    run, out, options = it.run_of(training.name), it.eval_of(training.name), it.eval

    def measure(_: bool) -> None:
        model = None if options.cache else _moved_model(it, checked, run)
        asked = options.with_values(model=model)
        summary = evaluate(run, it.prompts, asked, selection=it.eval_selection)
        summary.require_sound()
        note(f"Acceptance length: {summary.estimate}")
        with atomic_file(out) as file:
            file.write(msgspec.json.encode(summary))

    def inputs() -> str:
        prompts = it.prompts and open_rows(it.prompts, it.eval_selection).identity
        cache = options.cache and open_cache(options.cache).fingerprint
        return fingerprint([_weights(run), prompts, cache, checksum(out.read_bytes())])

    after = (f"train {training.name}",)
    return Step("eval", str(out), _decisive(it, "eval"), after, measure, training.name, inputs)


def _export(it: Experiment, checked: Checked, training: Training) -> Step:
    assert it.export
    name, (drafter, outline) = training.name, checked.drafting[training.name]
    run, out = it.run_of(name), it.export_of(name)
    format = format_for(drafter, it.export.format, outline).name
    write = partial(export_run, run, out, format, step=it.export.step)
    return Step(
        "export",
        str(out),
        _decisive(it, "export"),
        (f"train {name}",),
        lambda overwrite: write(model=_moved_model(it, checked, run), overwrite=overwrite),
        name,
    )


def _weights(run: Path) -> str:
    """A fingerprint. Each checkpoint's record holds the checksums of its files."""
    store = Store(run)
    return fingerprint([checksum(store.read(name)) for name in record_names(store)])


def _moved_model(it: Experiment, checked: Checked, run: Path) -> str | None:
    was = RunManifest.read(Store(run)).verifier
    return None if was.model == checked.verifier.model else it.model
