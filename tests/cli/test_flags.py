from pathlib import Path
from typing import Annotated, Any

import click
import pytest
from click.testing import CliRunner

from draftcache.cli.flags import flags_of
from draftcache.core import UsageError
from draftcache.core.options import Options, option


class Example(Options, frozen=True, kw_only=True):
    count: Annotated[int | None, option("How many.", ge=1)] = None
    layers: Annotated[tuple[int, ...] | None, option("Which.")] = None
    file: Annotated[Path | None, option("Where.")] = None
    values: Annotated[dict[str, Any] | None, option("More.", flag="--set")] = None


def parsed(*arguments):
    seen = []
    command = click.command("example")(flags_of(Example)(lambda options: seen.append(options)))
    CliRunner().invoke(command, arguments, catch_exceptions=False, standalone_mode=False)
    return seen[0]


def test_flags_become_typed_options():
    found = parsed("--layers", "2, 15", "--file", "a.txt", "--set", "on=False", "--set", "to=a=b")
    assert found == Example(layers=(2, 15), file=Path("a.txt"), values={"on": False, "to": "a=b"})


@pytest.mark.parametrize("arguments", [("--layers", "2;15"), ("--set", "on"), ("--count", "x")])
def test_a_malformed_value_is_wrong_usage(arguments):
    with pytest.raises(click.BadParameter):
        parsed(*arguments)


def test_python_callers_are_checked_too():
    assert Example(layers=[1, 2], file="a.txt") == Example(layers=(1, 2), file=Path("a.txt"))
    with pytest.raises(UsageError, match=r"--count can't be 0\. It must be at least 1"):
        Example(count=0)
    with pytest.raises(UsageError, match="--count can't be '3'"):
        Example(count="3")
