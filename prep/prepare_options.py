"""How conversations become ids and loss masks."""

from pathlib import Path
from typing import Annotated

import msgspec

from ..core.options import Options, option
from .options import TemplateArgs

DEFAULT_MAX_LENGTH = 8192


class PrepareOptions(Options, frozen=True, kw_only=True):
    model: Annotated[
        str,
        option("The verifier: a hub id, ID@REVISION or a folder. Only its tokenizer is loaded."),
    ]
    max_length: Annotated[
        int | None,
        option(
            "Cut samples to this many tokens. "
            f"By default {DEFAULT_MAX_LENGTH}, or the model's context if that is shorter.",
            ge=2,
        ),
    ] = None
    chat_template: Annotated[
        Path | None, option("A Jinja template to use instead of the model's.", metavar="FILE")
    ] = None
    template_args: TemplateArgs = msgspec.field(default_factory=dict)
    workers: Annotated[
        int | None,
        option(
            "Processes to use; one a core by default. The output is the same for any number.", ge=1
        ),
    ] = None
    trust_remote_code: Annotated[bool, option("Run tokenizer code that comes with the model.")] = (
        False
    )
