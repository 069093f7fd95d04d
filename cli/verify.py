"""`draftcache verify`"""

from collections.abc import Collection

import click

from ..core.console import note
from ..core.errors import DamageError, DraftcacheError, UsageError
from ..core.manifest import kind_of
from ..core.records import KINDS
from ..core.store import Store
from .flags import json_flag
from .output import finish

_RERUN = "Run the command that made it again: that rebuilds what is damaged or missing."


@click.command("verify")
@click.argument("path")
@click.option("--deep", is_flag=True, help="Also recompute some of a cache's samples.")
@click.option("--model", help="For --deep: where the verifier is, if it has moved.")
@click.option("--device", help="For --deep: cpu, cuda or cuda:N.")
@click.option("--trust-remote-code", is_flag=True, help="For --deep: run the verifier's own code.")
@json_flag
def verify_command(
    path: str,
    deep: bool,
    model: str | None,
    device: str | None,
    trust_remote_code: bool,
    as_json: bool,
) -> None:
    """Check a selection, prepared data, a cache, a run or an exported drafter."""
    try:
        kind = kind_at(path, ("selection", "prepared", "cache", "run", "run-export"))
    except DamageError as error:
        return _conclude({"damage": [error.cause]}, [error.cause], error.remedy, as_json)
    if kind == "cache":
        from ..cache import verify_cache

        verdict = verify_cache(
            path, deep=deep, model=model, device=device, trust_remote_code=trust_remote_code
        )
        note(f"Sound: {verdict.shards:,} shards, with {verdict.samples:,} samples.")
        if verdict.worst_error is not None:
            count, worst = verdict.recomputed, verdict.worst_error
            note(f"Recomputed {count} samples: their states are off by {worst:.2%} at most.")
        return _conclude(verdict, verdict.damage, verdict.remedy, as_json)
    if deep:
        raise UsageError(f"--deep is for caches, and {path} is not one.", "Leave it out.")
    damage = _damage_in(kind, path)
    return _conclude({"damage": damage}, damage, _RERUN, as_json)


def _damage_in(kind: str, path: str) -> list[str]:
    from .. import prep, train

    if kind in ("run", "run-export"):
        return train.verify_run(path)
    return prep.verify_prepared(path) if kind == "prepared" else prep.verify_selection(path)


def _conclude(verdict: object, damage: list[str], remedy: str, as_json: bool) -> None:
    finish(verdict, damage or ["No damage found."], as_json=as_json)
    if damage:
        raise DamageError(f"Found {len(damage):,} fault{'s' * (len(damage) > 1)}.", remedy)


def kind_at(path: str, known: Collection[str]) -> str:
    store = Store(path)
    kind = "selection" if store.folder and store.folder.is_file() else kind_of(store)
    if kind not in known:
        raise DraftcacheError(
            f"{store} holds {KINDS.get(kind, kind)}, which this command doesn't read.",
            f"Give {' or '.join(KINDS[each] for each in known)}.",
        )
    return kind
