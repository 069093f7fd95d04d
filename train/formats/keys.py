"""Settings in a config.json, by dotted path."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]


class Key(NamedTuple):
    """Where a format keeps one field of a drafter's config."""

    field: str
    paths: tuple[str, ...]
    """The first is written. The others are read too."""
    absent: Any = None
    """What servers make of a missing key. None leaves it to the drafter's config."""

    def read(self, config: Json) -> Any:
        found = (lookup(config, path) for path in self.paths)
        return next((value for value in found if value is not None), self.absent)


class Unreadable(Exception):
    """Why a checkpoint can't be taken as it is, as the end of a sentence."""


def lookup(config: Any, path: str) -> Any:
    for name in path.split("."):
        config = config.get(name) if isinstance(config, dict) else None
    return config


def nested(settings: Iterable[tuple[str, Any]]) -> Json:
    config: Json = {}
    for path, value in settings:
        *parents, name = path.split(".")
        table = config
        for parent in parents:
            table = table.setdefault(parent, {})
        table[name] = value
    return config


def check_neutral(config: Json, neutral: Mapping[str, Any]) -> None:
    """Refuse any setting whose arithmetic our drafters lack."""
    for path, harmless in neutral.items():
        if (value := lookup(config, path)) not in (None, harmless):
            raise Unreadable(f"it sets {path} to {value!r}, which draftcache does not implement")
