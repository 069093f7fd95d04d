"""The checkpoint formats that servers read. Each one's tables drive import and export alike."""

from .base import Format
from .dflash import DFlashHf, DFlashSpeculators
from .eagle3 import Eagle3Hf, Eagle3Speculators

FORMATS: tuple[Format, ...] = (Eagle3Speculators(), DFlashSpeculators(), Eagle3Hf(), DFlashHf())
