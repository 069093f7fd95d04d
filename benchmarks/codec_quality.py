"""Whether drafters notice q2 and q1: each is trained from `raw` twice, and once from each codec.

Each step's result is kept under out/bench/codec-quality, so a run that was stopped goes on from
there. Name studies on the command line to run only those.
"""

import json
import sys
from typing import NamedTuple

from .harness import SMOLLM, WORK, corpus, draftcache, heading, kept_under, measure, report
from .replay import acceptance_length, standard_error

HERE = WORK / "codec-quality"
SOURCE = "conversations/mtbench101.jsonl"
NEW_TOKENS = 64
ASKED_EVERY = 14  # Of the rows that no drafter trains on.
EVAL_PROMPTS = 12
SMALL_DFLASH = "--set num_hidden_layers=2 --set block_size=8 --set max_anchors=256"


class Study(NamedTuple):
    model: str
    drafter: str
    flags: str


STUDIES = {
    "eagle3-135M": Study(SMOLLM, "eagle3", "--epochs 1"),
    "dflash-135M": Study(SMOLLM, "dflash", f"{SMALL_DFLASH} --draft-vocab 8192 --epochs 1"),
    "eagle3-360M": Study("HuggingFaceTB/SmolLM2-360M-Instruct", "eagle3", "--epochs 1"),
}
RUNS = {"raw": ("raw", 0), "q1": ("q1", 0), "q2": ("q2", 0), "raw-seed1": ("raw", 1)}
LEAST_SHARE = {"q2": 0.99, "q1": 0.98}

kept = kept_under(HERE / "results")


def rows_file(name, rows):
    HERE.mkdir(parents=True, exist_ok=True)
    (HERE / name).write_text("".join(corpus(SOURCE).read_text().splitlines(keepends=True)[rows]))
    return HERE / name


def extracted(chats, model, out, *drafters):
    draftcache("prepare", chats, "--model", model, "--out", f"{out}-prepared")
    flags = [each for drafter in drafters for each in ("--drafter", drafter)]
    return draftcache("extract", f"{out}-prepared", *flags, "--out", out).result


@kept
def cache(study, codec):
    """Every other conversation, with the taps of the study's drafter alone."""
    (model, drafter, _), folder = STUDIES[study], HERE / study
    if codec == "raw":
        extracted(rows_file("chats.jsonl", slice(0, None, 2)), model, folder / "raw", drafter)
    else:
        cache(study, "raw")
        draftcache("recode", folder / "raw", "--codec", codec, "--out", folder / codec)
    return draftcache("inspect", folder / codec).result


@kept
def trained(study, run):
    (codec, seed), folder = RUNS[run], HERE / study
    cache(study, codec)
    flags = ("--drafter", STUDIES[study].drafter, *STUDIES[study].flags.split(), "--seed", seed)
    cost = draftcache("train", folder / codec, "--out", folder / f"run-{run}", *flags)
    return cost.result | {"cpu_seconds": cost.cpu_seconds}


@kept
def own_answers(size):
    """An exact cache of other conversations, as the verifier itself answers them."""
    studies = [each for name, each in STUDIES.items() if name.endswith(size)]
    model, chats = studies[0].model, HERE / f"answers-{size}.jsonl"
    asked = rows_file("asked.jsonl", slice(1, None, 2 * ASKED_EVERY))
    draftcache(
        "regenerate", asked, "--model", model, "--max-new-tokens", NEW_TOKENS, "--out", chats
    )
    extracted(chats, model, HERE / f"answers-{size}", *(each.drafter for each in studies))
    return draftcache("inspect", HERE / f"answers-{size}").result


@kept
def replayed(study, run):
    size = study.partition("-")[2]
    trained(study, run)
    own_answers(size)
    arguments = HERE / study / f"run-{run}", HERE / f"answers-{size}"
    return measure(sys.executable, "-m", "benchmarks.replay", *arguments).result


@kept
def evaluated(study, run):
    trained(study, run)
    flags = ("--limit", EVAL_PROMPTS, "--max-new-tokens", NEW_TOKENS)
    return draftcache("eval", HERE / study / f"run-{run}", *flags).result


def report_study(study):
    heading(f"{study}, from {cache(study, 'raw')['tokens']:,} tokens of mtbench101")
    for codec in LEAST_SHARE:
        found = cache(study, codec)
        report(f"{codec}: smaller than bfloat16", found["plain_bytes"] / found["bytes"], "times")
        report(f"{codec}: the teacher's KL", found["teacher_kl"])
    first = replayed(study, "raw")
    report("replay: raw", acceptance_length(first))
    for run in [*RUNS][1:]:
        counts = replayed(study, run)
        share = acceptance_length(counts) / acceptance_length(first)
        report(f"replay: {run} against raw", share, "times", at_least=LEAST_SHARE.get(run))
        report("  its standard error over the conversations", standard_error(counts, first))
    first = evaluated(study, "raw")
    report(f"eval, {first['generated_tokens']:,} tokens: raw", first["acceptance_length"])
    for run in [*RUNS][1:]:
        found = evaluated(study, run)
        assert found["matches_verifier"], json.dumps(found)
        share = found["acceptance_length"] / first["acceptance_length"]
        report(f"eval: {run} against raw", share, "times", at_least=LEAST_SHARE.get(run))


if __name__ == "__main__":
    for name in sys.argv[1:] or STUDIES:
        report_study(name)
