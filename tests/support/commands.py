"""Runs the command line in this process."""

import json

from click.testing import CliRunner

from draftcache.cli import main


def run(*arguments, status=0):
    """Check the exit status, and that no traceback would have reached the user."""
    result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def summary(*arguments):
    return json.loads(run(*arguments, "--json").stdout)
