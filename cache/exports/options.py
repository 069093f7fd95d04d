"""The settings of `export` for a cache."""

from typing import Annotated, Literal

from ...core.options import Options, option

CacheFormat = Literal["speculators", "specforge", "modelopt"]

DEFAULT_DRAFT_VOCAB = 32_000


class CacheExportOptions(Options, frozen=True, kw_only=True):
    layers: Annotated[
        tuple[int, ...] | None,
        option("For a cache: the taps to export. Default: all of them.", metavar="2,15,27"),
    ] = None
    draft_vocab: Annotated[
        int | None,
        option(
            "For a cache: how many tokens the vocabulary map keeps. "
            f"Default: {DEFAULT_DRAFT_VOCAB:,}, or all if there are fewer.",
            ge=1,
        ),
    ] = None
