from .extraction import extract as extract
from .options import ExtractOptions as ExtractOptions
from .options import RecodeOptions as RecodeOptions
from .reader import Cache as Cache
from .reader import Sample as Sample
from .reader import open_cache as open_cache
from .recoding import recode as recode
from .summary import CacheSummary as CacheSummary
