"""Runs the verifier over prepared data, and writes the cache."""

from collections.abc import Iterator
from contextlib import closing

from ..core.console import Progress
from ..core.devices import pick_device
from ..core.store import Location, Store
from ..prep.prepared import open_prepared
from .cluster.driver import Cluster
from .engines import Engine, open_engine
from .options import ExtractOptions
from .writing.allowance import Allowance, TooManyFailures
from .writing.destination import check_new_home, check_space, is_begun
from .writing.jobs import shard_jobs
from .writing.output import Output
from .writing.request import Request
from .writing.summary import CacheSummary
from .writing.verifier_files import keep_verifier
from .writing.writer import ShardDraft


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
    verifier = _ThisProcess(request) if options.ray is None else Cluster(request, store, options)
    with closing(verifier):
        if not is_begun(store, request.manifest):
            check_new_home(store, request.manifest, planned.space_needed(), overwrite=overwrite)
            verifier.load()  # Nothing is claimed or replaced for a verifier that won't load.
        output = Output(store, request.manifest, overwrite=overwrite)
        pending = output.pending(planned.estimated_bytes[options.codec], options.share())
        if pending:
            check_space(store, options.codec, request.sizes(pending))
        keep_verifier(store, output.manifest.origin, request.verifier_files, verifier.weights)
        if pending:
            try:
                verifier.write_shards(output, pending)
            except TooManyFailures:
                _give_another_chance(output)
                raise
    return planned.after(output, output.finish())


class _ThisProcess:
    """Loads the verifier when it is first called for, which may be never."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._device = pick_device(request.engine_settings.device)
        self._engine: Engine | None = None

    def load(self) -> Engine:
        if self._engine is None:
            manifest, settings = self._request.manifest, self._request.engine_settings
            self._engine = open_engine(
                manifest.engine, manifest.verifier, manifest.layers, settings
            )
            self._engine.check(self._request.plan.first_tokens())
        return self._engine

    def weights(self) -> bytes:
        return self.load().weights().to_bytes()

    def write_shards(self, output: Output, pending: list[int]) -> None:
        engine, tokens = self.load(), self._request.plan.volume(pending).stored_tokens
        with Progress("Extracting", tokens, "tokens") as progress:
            output.write_shards(self._drafts(engine, output, pending, progress), self._device)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()

    def _drafts(
        self, engine: Engine, output: Output, pending: list[int], progress: Progress
    ) -> Iterator[ShardDraft]:
        plan = self._request.plan
        allowance = Allowance(plan.volume().samples)
        for job in shard_jobs(output.store, output.manifest, plan, pending, allowance, progress):
            draft = job.compute(engine, progress.advance)
            allowance.settle(job.number, len(job.samples), draft.set_aside)
            yield draft


def _give_another_chance(output: Output) -> None:
    """Samples that a failing engine set aside were probably not at fault."""
    for number in output.written:
        if output.shards[number].set_aside:
            output.withdraw(number)
