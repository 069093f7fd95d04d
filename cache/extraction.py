"""Runs the verifier over prepared data, and writes the cache."""

from collections.abc import Iterator
from contextlib import closing

from ..core.console import Progress, warn
from ..core.devices import pick_device
from ..core.store import Location, Store
from ..prep.prepared import open_prepared
from .destination import check_new_home, check_space, is_begun
from .engines import Engine, open_engine
from .jobs import ShardJob, TooManyFailures
from .options import ExtractOptions
from .output import Output
from .request import Request
from .summary import CacheSummary
from .verifier_files import keep_verifier
from .writer import ShardDraft

# Samples may be set aside at this rate, and this many more in a burst. Past that, the run stops.
_FAILURE_RATE = 0.01
_FAILURE_BURST = 4


def extract(
    prepared: Location,
    out: Location,
    options: ExtractOptions | None = None,
    *,
    overwrite: bool = False,
) -> CacheSummary:
    """Cache the verifier's hidden states for every prepared sample.

    Run again, it goes on where it stopped, rebuilds what is damaged, or does nothing.
    """
    options = options or ExtractOptions()
    request, store = Request(open_prepared(prepared), options), Store(out)
    planned = request.summary(store)
    if options.dry_run:
        return planned
    device = pick_device(options.device)
    with closing(_LazyEngine(request)) as engine:
        if not is_begun(store, request.manifest):
            check_new_home(store, request.manifest, planned.space_needed(), overwrite=overwrite)
            engine()  # Nothing is claimed or replaced for a verifier that won't load.
        output = Output(store, request.manifest, overwrite=overwrite)
        pending = output.pending(planned.estimated_bytes[options.codec], options.share())
        if pending:
            check_space(store, options.codec, request.sizes(pending))
        origin, files = output.manifest.origin, request.verifier_files
        keep_verifier(store, origin, files, lambda: engine().weights().to_bytes())
        if pending:
            try:
                output.write_shards(_drafts(request, output, pending, engine()), device)
            except TooManyFailures:
                _give_another_chance(output)
                raise
    return planned.after(output, output.finish())


class _LazyEngine:
    """Loads the verifier when it is first called for, which may be never."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._engine: Engine | None = None

    def __call__(self) -> Engine:
        if self._engine is None:
            manifest, settings = self._request.manifest, self._request.engine_settings
            self._engine = open_engine(
                manifest.engine, manifest.verifier, manifest.layers, settings
            )
            self._engine.check(self._request.plan.first_tokens())
        return self._engine

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()


def _drafts(
    request: Request, output: Output, pending: list[int], engine: Engine
) -> Iterator[ShardDraft]:
    allowance: float = _FAILURE_BURST
    with Progress("Extracting", request.plan.volume(pending).stored_tokens, "tokens") as progress:
        for number in pending:
            if output.is_committed(number):  # Another run got there first.
                progress.advance(request.plan.volume([number]).stored_tokens)
                continue
            samples = request.plan.samples(number)
            allowance = min(allowance, _FAILURE_BURST) + _FAILURE_RATE * len(samples)
            job = ShardJob(output.store, output.manifest, number, samples, int(allowance))
            draft = job.compute(engine, progress.advance)
            allowance -= len(draft.set_aside)
            for sample in draft.set_aside:
                warn(f"Sample {sample.id!r} is set aside: {sample.reason}.")
            yield draft


def _give_another_chance(output: Output) -> None:
    """Samples that a failing engine set aside were probably not at fault."""
    for number in output.written:
        if output.shards[number].set_aside:
            output.withdraw(number)
