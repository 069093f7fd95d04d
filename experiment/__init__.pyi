from .options import RunOptions as RunOptions
from .running import ExperimentSummary as ExperimentSummary
from .running import run_experiment as run_experiment
