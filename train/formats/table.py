"""Every format. A drafter with no entry here trains and evaluates, but can't be exported."""

from .base import Format
from .dflash import DFlashHf, DFlashSpeculators
from .eagle3 import Eagle3Hf, Eagle3Speculators

FORMATS: tuple[Format, ...] = (Eagle3Speculators(), DFlashSpeculators(), Eagle3Hf(), DFlashHf())
