"""Every format. A drafter with no entry here trains and evaluates, but can't be exported."""

from .base import Format
from .dflash import DFlashHf, DFlashSpeculators
from .eagle3 import Eagle3Hf, Eagle3Speculators

# speculators' come first, because its DFlash has the same architecture's name as the plain one.
FORMATS: tuple[Format, ...] = (Eagle3Speculators(), DFlashSpeculators(), Eagle3Hf(), DFlashHf())
