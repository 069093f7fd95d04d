"""The command line, with DFlash left at random weights, to show what its warm start is worth."""

import runpy

from draftcache.train.drafters.base import Drafter
from draftcache.train.drafters.dflash import DFlash

from .harness import CLI

if __name__ == "__main__":
    DFlash.initialise, DFlash.starts_warm = Drafter.initialise, False
    runpy.run_module(CLI, run_name="__main__")
