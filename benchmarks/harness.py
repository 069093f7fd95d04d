"""What the benchmarks share: corpora, the peers' environments, timing and the report."""

import functools
import json
import os
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
CORPORA = Path(os.environ.get("DRAFTCACHE_CORPORA", CHECKOUT.parent / "shared" / "data"))
WORK = CHECKOUT / "out" / "bench"
CLI = "draftcache.cli"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS_PYTHON = CHECKOUT / ".venv-peers" / "bin" / "python"
VLLM_PYTHON = CHECKOUT / ".venv-vllm" / "bin" / "python"


@dataclass(frozen=True)
class Cost:
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int
    stdout: str

    @property
    def result(self):
        """The JSON on the last line of output."""
        return json.loads(self.stdout.splitlines()[-1])


def corpus(name):
    path = CORPORA / name
    if not path.exists():
        sys.exit(f"{path} is missing. docs/benchmarks.md says where to get it.")
    return path


def measure(*command, threads=1, env=None):
    """Run a command in a process of its own, so that its time and peak memory are its own."""
    limits = {name: str(threads) for name in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS")}
    started = time.perf_counter()
    with subprocess.Popen(
        [str(each) for each in command],
        cwd=CHECKOUT,
        env=os.environ | limits | (env or {}),
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - started, cpu_seconds, usage.ru_maxrss * 1024, stdout)


def draftcache(*arguments, threads=1, program=CLI):
    return measure(sys.executable, "-m", program, *arguments, "--json", threads=threads)


def kept_under(folder):
    """A decorator for steps whose results are JSON: each is run once, and then read from disk."""

    def kept(step):
        @functools.wraps(step)
        def from_disk_if_there(*arguments):
            path = folder / f"{'-'.join([step.__name__, *arguments])}.json"
            if not path.exists():
                text = json.dumps(step(*arguments))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
            return json.loads(path.read_text())

        return from_disk_if_there

    return kept


def heading(title):
    print(
        f"\n## {title}\n{_processor()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    )


def report(name, value, unit="", *, at_least=None, at_most=None):
    """Print one figure, and whether it meets its target."""
    verdict = ""
    if at_least is not None:
        verdict = f"{'met' if value >= at_least else 'MISSED'}: at least {at_least:g}"
    if at_most is not None:
        verdict = f"{'met' if value <= at_most else 'MISSED'}: at most {at_most:g}"
    figure = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    print(f"{name:<64}{figure:>12} {unit:<16}{verdict}".rstrip(), flush=True)


def _processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
