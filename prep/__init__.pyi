from .preparation import PrepareSummary as PrepareSummary
from .preparation import prepare as prepare
from .prepare_options import PrepareOptions as PrepareOptions
from .options import SelectOptions as SelectOptions
from .reproduction import reproduce as reproduce
from .selection import select as select
