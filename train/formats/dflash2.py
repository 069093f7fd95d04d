"""DFlash2's checkpoints: DFlash's, under another name and with four more keys."""

from collections.abc import Iterator

from .base import Settings, Trained
from .dflash import DFlashFormat, DFlashHf, DFlashSpeculators
from .hf_config import Key
from .servers import NEEDS_V2_RUNNER

_OWN = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


class DFlash2Format(DFlashFormat):
    ARCHITECTURE = "DFlash2DraftModel"
    VLLM_METHOD = "dflash"

    def caveats(self, trained: Trained) -> Iterator[str]:
        yield NEEDS_V2_RUNNER
        yield from super().caveats(trained)


class DFlash2Hf(DFlash2Format, DFlashHf):
    KEYS = (*DFlashHf.KEYS, *(Key(name, (f"dflash_config.{name}",)) for name in _OWN))

    def settings(self, trained: Trained) -> Settings:
        yield from super().settings(trained)
        yield (
            "dflash_config.block_size",
            trained.drafter.config.block_size,
        )  # As published ones have it.


class DFlash2Speculators(DFlash2Format, DFlashSpeculators):
    KEYS = (*DFlashSpeculators.KEYS, *(Key(name, (name,)) for name in _OWN))
    NON_CAUSAL_IF_ABSENT = True
