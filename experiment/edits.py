"""Where each step stands, given the file as it is now and what has been run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ..core.errors import DraftcacheError
from ..train.options import DEFAULT_EPOCHS
from .ledger import Entry, Ledger, as_recorded
from .steps import Step

State = Literal["to do", "begun", "done", "to extend", "to redo"]

_LENGTH = ("epochs", "max_steps")
_DERIVED = ("eval", "export")


class Standing(NamedTuple):
    step: Step
    state: State
    edits: Sequence[str] = ()
    """Those that would replace its finished work, in words."""


def standings(steps: Sequence[Step], ledger: Ledger) -> list[Standing]:
    found: dict[str, Standing] = {}
    for step in steps:
        before = [found[label] for label in step.after if label in found]
        found[step.label] = _standing(step, ledger.steps.get(step.label), before)
    return list(found.values())


def refuse_edits(found: Sequence[Standing]) -> None:
    if edits := dict.fromkeys(edit for each in found for edit in each.edits):
        labels = ", ".join(each.step.label for each in found if each.state == "to redo")
        raise DraftcacheError(
            f"The file has changed since it was run: {'; '.join(edits)}. That would replace the "
            f"work of: {labels}.",
            "Undo the edit, give a changed [[train]] a new name, choose another out, "
            "or add --overwrite.",
        )


def _standing(step: Step, entry: Entry | None, before: Sequence[Standing]) -> Standing:
    if not step.has_output:
        return Standing(step, "to do")
    now = as_recorded(step.settings)
    then = entry.settings if entry else now
    changed = [key for key in then | now if then.get(key) != now.get(key)]
    finished = bool(entry and entry.finished)
    if not finished:  # The stage judges for itself, but `train` keeps a key that is left out.
        changed = [key for key in changed if step.stage == "train" and key not in now]
    is_longer = step.stage == "train" and _is_longer(then, now, step)
    edits = [_in_words(key, then, now) for key in changed if not (is_longer and _is_length(key))]
    is_derived = step.stage in _DERIVED
    edits += step.lacks + [
        f"{step.name} starts from {each.step.name}, which is to be trained further"
        for each in before
        if each.state == "to extend" and not is_derived
    ]
    # More taps in the cache change nothing for a run that is finished.
    is_stale = any(x.state == "to redo" and not (finished and _only_grows(x)) for x in before)
    if edits or is_stale or (is_derived and any(each.state != "done" for each in before)):
        return Standing(step, "to redo", edits)
    return Standing(step, "to extend" if changed else "done" if finished else "begun")


def _only_grows(standing: Standing) -> bool:
    return bool(standing.edits) and standing.edits == standing.step.lacks


def _is_length(key: str) -> bool:
    return key.rpartition(" ")[2] in _LENGTH


def _is_longer(then: Mapping[str, Any], now: Mapping[str, Any], step: Step) -> bool:
    def limits(settings: Mapping[str, Any]) -> tuple[float, float]:
        epochs, steps = (settings.get(f"[[train]] {step.name} {key}") for key in _LENGTH)
        return epochs or (math.inf if steps else DEFAULT_EPOCHS), steps or math.inf

    return all(new >= old for old, new in zip(limits(then), limits(now), strict=True))


def _in_words(key: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    was, is_now = (repr(each[key]) if key in each else "not given" for each in (then, now))
    return f"{key} was {was}, and is {is_now}"
