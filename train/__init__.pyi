from .evaluation import EvalSummary as EvalSummary
from .evaluation import evaluate as evaluate
from .options import EvalOptions as EvalOptions
from .options import TrainOptions as TrainOptions
from .training import TrainSummary as TrainSummary
from .training import train as train
