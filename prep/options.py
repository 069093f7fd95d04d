"""Which rows to take from the sources, and how to read them."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from ..core.options import Options, option

TemplateArgs = Annotated[
    dict[str, Any],
    option(
        "A variable for the chat template, such as enable_thinking=false. Can be repeated.",
        flag="--template-arg",
        metavar="NAME=VALUE",
    ),
]


class SelectOptions(Options, frozen=True, kw_only=True):
    split: Annotated[
        str | None, option("The split of a hub data set or a folder.", metavar="NAME")
    ] = None
    revision: Annotated[
        str | None, option("A hub data set's branch, tag or commit.", metavar="REVISION")
    ] = None
    mapping: Annotated[
        Path | None,
        option("Take the rows that this file numbers, in its order.", metavar="FILE"),
    ] = None
    limit: Annotated[int | None, option("Read this many rows.", ge=1)] = None
    seed: Annotated[int | None, option("Shuffle all sources together, before --limit.")] = None
    dedupe: Annotated[bool, option("Drop exact repeats of a conversation.")] = False
    messages_field: Annotated[
        str | None,
        option("The field that holds the messages; a.b reaches inside a.", metavar="NAME"),
    ] = None
    roles: Annotated[
        dict[str, str],
        option(
            "Read the role NAME as system, user, assistant or tool. Can be repeated.",
            flag="--role",
            metavar="NAME=ROLE",
        ),
    ] = msgspec.field(default_factory=dict)
    strict: Annotated[bool, option("Stop at the first rejected row.")] = False
