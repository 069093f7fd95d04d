"""Trains one [[train]] on several of this machine's GPUs. torchrun starts this as each rank."""

import signal
import subprocess
import sys

import msgspec

from ..core.console import console, printable
from ..core.errors import DraftcacheError
from ..train import TrainOptions, train
from ..train.stopping import stop_requests


def train_on_ranks(cache: str, out: str, options: TrainOptions, *, overwrite: bool) -> None:
    ranks, alone = options.ranks or 1, options.with_values(ranks=None)
    if ranks == 1:
        train(cache, out, alone, overwrite=overwrite)
        return
    work = msgspec.json.encode([cache, out, alone.named_values(), overwrite], enc_hook=str).decode()
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("-m", __name__, work),
    ]
    # In a session of its own, it hears of a signal once, from here, and then saves.
    with (
        stop_requests() as stop,
        subprocess.Popen(command, stdout=2, start_new_session=True) as job,
    ):
        while not (stop.number or _ends_soon(job)):
            pass
        if job.poll() is None:
            job.send_signal(signal.SIGTERM)
    if job.returncode:
        raise DraftcacheError(
            f"Training {out} on {ranks} ranks stopped before its end.",
            "Its messages are above. Run the same command to go on from the last checkpoint.",
        )


def _ends_soon(job: "subprocess.Popen[bytes]") -> bool:
    try:
        job.wait(0.2)
    except subprocess.TimeoutExpired:
        return False
    return True


def _as_a_rank(work: str) -> None:
    cache, out, named, overwrite = msgspec.json.decode(work)
    try:
        train(cache, out, TrainOptions(**named), overwrite=overwrite)
    except DraftcacheError as error:
        console.print(printable(f"Error: {error}"), style="red")
        sys.exit(1)


if __name__ == "__main__":
    _as_a_rank(sys.argv[1])
