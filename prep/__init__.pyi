from .preparation import PrepareSummary as PrepareSummary
from .preparation import prepare as prepare
from .prepare_options import PrepareOptions as PrepareOptions
