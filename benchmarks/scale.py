"""The cache at a million samples, and behind a slow link. The states come from a toy engine."""

import json
import os
import re
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import constants
from msgspec.structs import replace

from draftcache.cache import ExtractOptions, RecodeOptions, extract, recode, verify_cache
from draftcache.cache.format.counts import TokenCounts
from draftcache.cache.format.manifest import (
    INDEX,
    INDEX_RECORD,
    TOKEN_COUNTS,
    CacheManifest,
    shard_file,
    shard_record,
)
from draftcache.cache.format.records import read_index_record
from draftcache.core.console import console
from draftcache.core.records import CheckedFile
from draftcache.core.store import Store

from .harness import WORK, draftcache, heading, measure, report
from .synthetic import ToyEngine, use_toy_engine, write_prepared

HERE = WORK / "scale"
FEW, MANY, MILLION = 10_000, 100_000, 1_000_000
# Samples are short, so that their number is what counts. A shard has 64, as with real ones.
LENGTHS, SYSTEM_PROMPT, SHARD_TOKENS = (16, 48), 2, 1600
STEPS = {
    "extract": lambda at: extract(at / "prepared", at / "raw", options()),
    "recode": lambda at: recode(at / "raw", at / "q4", RecodeOptions(codec="q4")),
    "recode again": lambda at: recode(at / "raw", at / "q4", RecodeOptions(codec="q4")),
    "verify": lambda at: verify_cache(at / "q4"),
}


def main(sections):
    from tests.support import tiny
    from tests.support.caches import prepare_tokens

    from .object_store import read_from_s3

    shutil.rmtree(HERE, ignore_errors=True)
    verifier = tiny.save_verifier(HERE / "verifier", hidden_size=16, head_dim=4)
    template = prepare_tokens(HERE / "template", verifier, [[5, 6, 7]])
    extract(template, HERE / "warm")  # What is imported on first use is not to be timed.
    console.quiet = True
    if "growth" in sections:
        heading(f"Scale: {MANY:,} samples against {FEW:,}")
        ten_times(template)
        verify_in_parts(HERE / str(MANY) / "q4")
        first_step(HERE / str(MANY) / "q4")
    if "start" in sections:
        heading(f"Scale: starting on {MILLION:,} samples")
        starts(write_prepared(template, HERE / "million", MILLION, LENGTHS, SYSTEM_PROMPT))
    if "s3" in sections:
        heading("Scale: S3, with 30 ms added to each request")
        read_from_s3(template, HERE / "warm", HERE)
    shutil.rmtree(HERE)


def options(**more):
    return ExtractOptions(shard_tokens=SHARD_TOKENS, **more)


def ten_times(template):
    for count in (FEW, MANY):
        write_prepared(template, HERE / str(count) / "prepared", count, LENGTHS, SYSTEM_PROMPT)
    peaks = {}
    for name in STEPS:
        few, many = (
            measure(sys.executable, "-m", __spec__.name, name, HERE / str(count)).result
            for count in (FEW, MANY)
        )
        peaks[name] = many["bytes"]
        report(f"{name}: {MANY:,} samples", many["seconds"], "CPU s")
        report(f"{name}: growth in CPU time", many["seconds"] / few["seconds"], "times", at_most=11)
        report(f"{name}: peak memory", many["bytes"] / 1e6, "MB")
        report(f"{name}: growth in memory", many["bytes"] / few["bytes"], "times", at_most=1.2)
    ratio = peaks["recode again"] / peaks["recode"]
    report("recode: a rerun's memory to the first run's", ratio, "times", at_most=1.1)


def step(name, folder):
    """Runs in a process of its own. The time leaves imports out, which would flatter its growth."""
    console.quiet = True
    if name == "extract":
        extract(HERE / "template" / "prepared", folder / "warm")
    seconds = cpu_seconds(lambda: STEPS[name](folder))
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps({"seconds": seconds, "bytes": 1024 * int(peak[1])}))


def cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def verify_in_parts(cache):
    whole = cpu_seconds(lambda: verify_cache(cache))
    parts = [cpu_seconds(lambda n=n: verify_cache(cache, part=f"{n}/4")) for n in range(4)]
    share = max(parts) / whole
    report("verify: the slowest of four parts, to the whole", share, "times", at_most=0.33)


def first_step(cache):
    """On an index that lists each shard and sample of `cache` ten times over."""
    store, times = Store(cache), MILLION // MANY
    manifest = CacheManifest.read(store)
    index = read_index_record(store, manifest)
    table, sink = pq.read_table(cache / INDEX), pa.BufferOutputStream()
    columns = {name: np.tile(table[name], times) for name in table.column_names}
    columns["row"] += np.arange(times).repeat(MANY) * MANY
    columns["shard"] += np.arange(times, dtype=np.int32).repeat(MANY) * manifest.shards
    columns["conversation_key"] = np.random.PCG64(0).random_raw(MILLION)
    pq.write_table(pa.table(columns, schema=table.schema), sink, compression="zstd")
    counts = TokenCounts(TokenCounts.from_bytes(index.token_counts.read(store)).table * times)
    index = replace(
        index,
        index=CheckedFile.write(store, INDEX, sink.getvalue().to_pybytes()),
        token_counts=CheckedFile.write(store, TOKEN_COUNTS, counts.to_bytes()),
        shards=index.shards * times,
    )
    store.write(INDEX_RECORD, index.to_bytes())
    replace(manifest, shards=manifest.shards * times).write(store)
    cost = draftcache("train", cache, "--out", HERE / "run", "--max-steps", 1)
    assert cost.result["train_samples"] + cost.result["held_out_samples"] == MILLION
    label = f"train on {MILLION:,} samples: a whole run of one step"
    report(label, cost.cpu_seconds, "CPU s", at_most=30)
    report(label, cost.wall_seconds, "s", at_most=30)


def starts(prepared):
    """Each is timed until it asks the engine for states. Imports are given apart."""

    class Started(Exception):
        pass

    def start(label, out, at_most=5, **more):
        started = time.perf_counter()
        with suppress(Started), mock.patch.object(ToyEngine, "states", side_effect=Started):
            cpu_before = time.process_time()
            extract(prepared, out, options(**more))
        report(label, time.process_time() - cpu_before, "CPU s", at_most=at_most)
        report(label, time.perf_counter() - started, "s", at_most=at_most)

    cache, store = HERE / "planned", Store(HERE / "planned")
    start("making and storing the plan, once", cache, at_most=None, plan_only=True)
    start("--dry-run, from the note", HERE / "unwritten", dry_run=True)
    shutil.rmtree(HERE / "notes")  # As on another machine.
    start("--dry-run, from the cache's plan", cache, dry_run=True)
    start("--part 3/16", cache, part="3/16")
    shards = CacheManifest.read(store).shards
    (cache / "shards").mkdir()
    for number in range(shards - 10):  # A resume lists these, and reads them only at its end.
        for name in (shard_record(number), shard_file(number, "0" * 16)):
            (cache / name).touch()
    start(f"a resume, with all but ten of {shards:,} shards there", cache)
    flags = ("--out", cache, "--shard-tokens", SHARD_TOKENS, "--dry-run")
    whole = draftcache("extract", prepared, *flags).cpu_seconds
    least = draftcache("extract", HERE / "template" / "prepared", *flags).cpu_seconds
    report("the whole --dry-run command, with Python's imports", whole, "CPU s")
    report("the same on one sample", least, "CPU s")


if __name__ == "__main__":
    # Where the orders of samples are noted.
    os.environ["HF_ASSETS_CACHE"] = constants.HF_ASSETS_CACHE = str(HERE / "notes")
    use_toy_engine()
    match sys.argv[1:]:
        case [name, folder] if name in STEPS:
            step(name, Path(folder))
        case sections:
            main(sections or ["growth", "start", "s3"])
