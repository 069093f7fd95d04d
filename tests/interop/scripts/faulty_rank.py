"""`draftcache`, with a fault on the last rank in one step: FAULT STEP, then the command."""

import os
import signal
import sys
import time
from pathlib import Path

from draftcache.cli import main
from draftcache.train.trainer import Trainer

fault, step, *command = sys.argv[1:]
accumulate = Trainer._accumulate


def faulty(trainer):
    is_last = int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"])
    if is_last and trainer.step + 1 == int(step):
        if fault == "read":
            raise OSError("The disk is gone")
        os.kill(os.getpid(), signal.Signals[fault])
    return accumulate(trainer)


Trainer._accumulate = faulty
main(command, standalone_mode=fault != "none")
time.sleep(1)  # /proc lists a thread for a moment after it has been joined.
print([each.read_text() for each in Path("/proc/self/task").glob("*/comm")], file=sys.stderr)
