"""Makes a run longer, in place."""

from msgspec.structs import replace

from ...core.console import note
from ...core.store import Store
from . import checkpoints
from .checkpoints import earlier_record_name
from .manifest import RunManifest


def extend(store: Store, begun: RunManifest, longer: RunManifest) -> None:
    """Take it back to before its rate began to fall. Its last and best weights are kept aside.

    The manifest changes last, so the same command finishes this after a kill.
    """
    old, found = begun.schedule, checkpoints.saved(store)
    resumable = [each.step for each in found if each.can_resume(old)]
    level = [step for step in resumable if step <= old.last_before_decay]
    start, warm_up = max(level, default=0), (old.warm_up_from, old.warm_up_steps)
    if resumable and not level:
        start = resumable[0]
        warm_up = (start, longer.schedule.warm_up_steps)
    for checkpoint in found:
        is_prized = checkpoint.step == old.steps or checkpoint is checkpoints.best_of(found)
        if is_prized and checkpoint.step >= start:
            checkpoint.write_weights_only(earlier_record_name(checkpoint.step, old.steps))
    for checkpoint in (each for each in found if each.step > start):
        store.delete(checkpoint.name)
    replace(longer, warm_up=warm_up).write(store)
    checkpoints.delete_uncommitted(store)
    anew = " Its rate had begun to fall, and warms up anew." if resumable and not level else ""
    note(
        f"Extending {store} to {longer.steps:,} steps, from step {start:,} of {old.steps:,}.{anew}"
    )


def keep_warm_up_ahead(store: Store) -> None:
    """If the checkpoint that an extension warmed up from is lost, the one before stands in."""
    manifest = RunManifest.read(store)
    schedule, checkpoint = manifest.schedule, checkpoints.to_resume(store, manifest.schedule)
    if (step := checkpoint.step if checkpoint else 0) < schedule.warm_up_from:
        replace(manifest, warm_up=(step, schedule.warm_up_steps)).write(store)
