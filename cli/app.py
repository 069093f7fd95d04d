"""The group of commands, and how their failures reach the user."""

import importlib
import os
from difflib import get_close_matches
from typing import Any

import click

from ..core.console import console, printable
from ..core.errors import DraftcacheError, UsageError

# In the order of the work. Each lives in the module of its name, as `command`.
COMMANDS = (
    "select",
    "reproduce",
    "regenerate",
    "prepare",
    "extract",
    "recode",
    "train",
    "eval",
    "export",
    "inspect",
    "verify",
)


class _Stages(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f".{cmd_name}", __package__).command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and (close := get_close_matches(args[0], COMMANDS, n=1)):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {close[0]!r}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DraftcacheError as error:
            _complain(error.cause, error.remedy)
            ctx.exit(2 if isinstance(error, UsageError) else 1)
        except BrokenPipeError:
            raise  # click ends quietly when a pager closes.
        except OSError as error:
            _complain(
                f"{error}.", "Check the path and its permissions, then run the command again."
            )
            ctx.exit(1)
        except KeyboardInterrupt:
            _complain("Interrupted.", "Finished work is kept: run the same command to go on.")
            ctx.exit(1)


def _complain(cause: str, remedy: str) -> None:
    console.print(printable(f"Error: {cause}"), style="red")
    console.print(printable(remedy))


@click.group(cls=_Stages, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="draftcache")
def main() -> None:
    """Train speculative-decoding drafters offline, from a cache of a verifier's hidden states."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
