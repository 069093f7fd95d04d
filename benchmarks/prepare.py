"""`prepare` beside the floor and beside SpecForge, on long chats, and on two cores.

The floor is `apply_chat_template` once a conversation, with no mask. Every timing starts with the
imports done and a fresh tokenizer loaded, which cost all sides the same. It includes reading the
file, and for `prepare` also probing the template and writing the output.
"""

import gc
import json
import os
import shutil
import time
from functools import partial
from unittest.mock import patch

from transformers import AutoTokenizer

from draftcache.core.console import console
from draftcache.prep import PrepareOptions, prepare
from draftcache.prep.prepared import prepare as preparation
from draftcache.prep.prepared.format import open_prepared

from .harness import PEERS_PYTHON, SMOLLM, WORK, corpus, heading, measure, report

FOLDER = WORK / "prepare"
MODEL = FOLDER / "tokenizer"  # A local copy keeps the network out of it.
UNCUT = 10**6
ROLES = {"human": "user", "gpt": "assistant"}
ROUNDS = 5


def chats_of(name):
    with corpus(f"conversations/{name}.jsonl").open(encoding="utf-8") as lines:
        rows = [json.loads(line)["conversations"] for line in lines]
    return [[{"role": ROLES[m["from"]], "content": m["value"]} for m in row] for row in rows]


def write(name, chats):
    path = FOLDER / f"{name}.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for chat in chats:
            print(json.dumps({"messages": chat}, ensure_ascii=False), file=file)
    return path


def floor(path, tokenizer):
    with path.open(encoding="utf-8") as lines:
        for line in lines:
            tokenizer.apply_chat_template(json.loads(line)["messages"])


def ours(path, tokenizer, workers=1):
    out = FOLDER / f"out-{workers}"
    shutil.rmtree(out, ignore_errors=True)
    with patch.object(preparation, "load_tokenizer", return_value=tokenizer):
        prepare(path, out, PrepareOptions(model=str(MODEL), max_length=UNCUT, workers=workers))


def best_seconds(*jobs, clock=time.process_time, rounds=ROUNDS):
    """The jobs take turns, so that a busy spell on the machine falls on all of them."""

    def seconds(job):
        tokenizer = AutoTokenizer.from_pretrained(MODEL)  # A used one remembers its words.
        gc.collect()
        started = clock()
        job(tokenizer)
        return clock() - started

    return [min(each) for each in zip(*([*map(seconds, jobs)] for _ in range(rounds)), strict=True)]


def against_the_floor(path):
    least, taken = best_seconds(partial(floor, path), partial(ours, path))
    tokens = open_prepared(FOLDER / "out-1").tokens
    report(f"{path.stem}: tokens", tokens)
    report(f"{path.stem}: the floor", least, "CPU s")
    report(f"{path.stem}: prepare", taken, "CPU s")
    report(f"{path.stem}: prepare over the floor", taken / least, "times", at_most=1.5)
    return tokens / taken


def against_specforge(path, rate, **target):
    script = "benchmarks/peers/specforge_masks.py"
    theirs = measure(PEERS_PYTHON, script, path, MODEL, UNCUT, env={"TQDM_DISABLE": "1"}).result
    report(f"{path.stem}: SpecForge", theirs["cpu_seconds"], "CPU s")
    ratio = rate * theirs["cpu_seconds"] / theirs["tokens"]
    report(f"{path.stem}: prepare's rate over SpecForge's", ratio, "times", **target)


def against_length(chats):
    """The same messages, dealt into chats of 20 turns and of 200."""
    messages = [message for chat in chats for message in chat]
    messages = messages[: len(messages) // 400 * 400]
    short, long = (
        write(f"turns-{n}", (messages[at : at + 2 * n] for at in range(0, len(messages), 2 * n)))
        for n in (20, 200)
    )
    twenty, two_hundred = best_seconds(partial(ours, short), partial(ours, long))
    report("Time a turn, 200 turns over 20", two_hundred / twenty, "times", at_most=1.25)


def on_two_cores(chats):
    # Marked copies, because prepare would encode an exact repeat from memory.
    copies = (
        [message | {"content": f"{copy}. {message['content']}"} for message in chat]
        for copy in range(8)
        for chat in chats
    )
    path = write("copies", copies)
    one, two = best_seconds(
        partial(ours, path, workers=1),
        partial(ours, path, workers=2),
        clock=time.perf_counter,
        rounds=2,
    )
    report("One worker", one, "s")
    report("Two workers' rate over one's", one / two, "times", at_least=1.7)
    files = [
        {file.name: file.read_bytes() for file in (FOLDER / out).rglob("*") if file.is_file()}
        for out in ("out-1", "out-2")
    ]
    different = sum(files[0].get(name) != files[1].get(name) for name in files[0] | files[1])
    report("Files that differ between the two", different, at_most=0)


def main():
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    console.quiet = True
    FOLDER.mkdir(parents=True, exist_ok=True)
    AutoTokenizer.from_pretrained(SMOLLM, model_max_length=UNCUT).save_pretrained(MODEL)
    short, long = chats_of("mtbench101"), chats_of("sharegpt_zh")

    heading("prepare")
    path = write("mtbench101", short)
    against_specforge(path, against_the_floor(path))
    path = write("sharegpt_zh", long)
    against_specforge(path, against_the_floor(path), at_least=25)
    against_length(short)
    on_two_cores(short + long)


if __name__ == "__main__":
    main()
