"""The child's side: takes rounds of prompts, and says where their states are.

A round's files are still being written when it ends. So a thread waits for those and replies,
while the engine goes on to the next round.
"""

import json
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, Protocol

Json = dict[str, Any]
_SECONDS_BETWEEN_LOOKS = 0.002


class Round(Protocol):
    def is_written(self) -> bool: ...

    def outputs(self) -> list[Json]:
        """For each prompt, its `paths` and its `logprobs`."""


class Worker(Protocol):
    longest: int

    def run(self, request: Json) -> Round: ...

    def idle(self) -> None:
        """Called while no round runs and the last one's files are awaited."""


def wait_until(done: Callable[[], bool], patience: float, meanwhile: Callable[[], object]) -> None:
    deadline = time.monotonic() + patience
    while not done() and time.monotonic() < deadline:
        meanwhile()
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def serve(start: Callable[[Json], Worker]) -> None:
    """Speaks lines of JSON, over the socket that the script's one argument numbers."""
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.setblocking(True)
    requests, replier = _received(channel), ThreadPoolExecutor(1)
    if (setup := requests.get()) is None:
        return

    def reply(message: Json) -> None:
        channel.sendall(json.dumps(message).encode() + b"\n")

    def reply_when_written(finished: Round) -> None:
        wait_until(finished.is_written, setup["patience"], lambda: None)
        reply({"outputs": finished.outputs()})

    try:
        worker = start(setup)
        reply({"longest": worker.longest})
        replied: Future[None] | None = None
        while request := requests.get():
            finished = worker.run(request)
            if replied:
                replied.result()
            replied = replier.submit(reply_when_written, finished)
            if not request["followed"]:
                wait_until(replied.done, 2 * setup["patience"], worker.idle)
                replied.result()
    except Exception as error:
        replier.submit(reply, {"error": f"{type(error).__name__}: {error}"})
        while requests.get():  # The parent may be reading files until it hangs up, or is killed.
            pass
    finally:
        shutil.rmtree(setup["folder"], ignore_errors=True)


def _received(channel: socket.socket) -> "SimpleQueue[Json | None]":
    """Read as they come, so that the parent never waits to send. None follows the last."""
    requests: SimpleQueue[Json | None] = SimpleQueue()

    def read() -> None:
        try:
            for line in channel.makefile("rb"):
                requests.put(json.loads(line))
        finally:
            requests.put(None)

    threading.Thread(target=read, daemon=True).start()
    return requests
