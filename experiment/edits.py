"""Where each step stands, given the file as it is now and what has been run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from ..core.errors import DraftcacheError
from ..core.records import fingerprint
from .ledger import Entry, Ledger, edit_in_words
from .steps import Step

State = Literal["to do", "begun", "done", "to extend", "to redo"]

_LENGTH = ("epochs", "max_steps")
_FOLLOW_THEIR_RUN = ("eval", "export")


class Standing(NamedTuple):
    step: Step
    wanted: Entry
    state: State
    edits: Sequence[str] = ()
    """Why its work would be replaced, in words, unless the steps before it have the reason."""


def standings(steps: Sequence[Step], ledger: Ledger) -> list[Standing]:
    found: dict[str, Standing] = {}
    for step in steps:
        before = [found[label] for label in step.after if label in found]
        upstream = fingerprint([(each.wanted.settings, each.wanted.upstream) for each in before])
        wanted = Entry(msgspec.json.decode(msgspec.json.encode(step.settings)), upstream, True)
        judged = _judged(step, wanted, ledger.steps.get(step.label), before)
        found[step.label] = Standing(step, wanted, *judged)
    return list(found.values())


def refuse_edits(found: Sequence[Standing]) -> None:
    if edits := dict.fromkeys(edit for each in found for edit in each.edits):
        labels = ", ".join(each.step.label for each in found if each.state == "to redo")
        raise DraftcacheError(
            f"The experiment has changed since it was run: {'; '.join(edits)}. That would replace "
            f"the work of: {labels}.",
            "Undo the edit, give a changed [[train]] a new name, choose another out, "
            "or add --overwrite.",
        )


def _judged(
    step: Step, wanted: Entry, entry: Entry | None, before: Sequence[Standing]
) -> tuple[State, list[str]]:
    if not step.has_output:
        return "to do", []
    then, now = (entry or wanted).settings, wanted.settings
    changed = [key for key in then | now if then.get(key) != now.get(key)]
    is_stale, finished = (
        (entry or wanted).upstream != wanted.upstream,
        bool(entry and entry.finished),
    )
    if not finished:  # The stage judges for itself, but `train` keeps a key that is left out.
        changed = [key for key in changed if step.stage == "train" and key not in now]
    is_longer = step.stage == "train" and _is_longer(then, now, step.name)
    grown = [key for key in changed if is_longer and key.endswith(_LENGTH)]
    edits = step.lacks + [edit_in_words(key, then, now) for key in changed if key not in grown]
    if (grown or not finished) and (obstacle := step.cannot_go_on()):
        edits.append(obstacle)
    is_explained = any(each.state == "to redo" for each in before)
    if is_stale and not (is_explained or step.stage in _FOLLOW_THEIR_RUN):
        edits.append(f"{step.label} was made from an earlier {before[-1].step.label}")
    if edits or is_stale:
        return "to redo", edits
    return "to extend" if grown else "done" if finished else "begun", []


def _is_longer(then: Mapping[str, Any], now: Mapping[str, Any], name: str) -> bool:
    keys = (f"[[train]] {name} {key}" for key in _LENGTH)
    return all(now.get(key, math.inf) >= then.get(key, math.inf) for key in keys)
