"""Whether drafters notice q2 and q1: each is trained from `raw` twice, and once from each codec.

Each step's result is kept under out/bench/codec-quality, so a run that was stopped goes on from
there. Name studies on the command line to run only those.
"""

import json
import sys
from typing import NamedTuple

from .harness import WORK, draftcache, heading, kept_under, measure, report
from .real_caches import VERIFIERS, cache, described, extracted, rows_file
from .replay import acceptance_length, standard_error

HERE = WORK / "codec-quality"
NEW_TOKENS = 64
ASKED_EVERY = {"135M": 32, "360M": 80}  # From row 1, so that no drafter has trained on them.
BRIEF = "--epochs 1 --batch-tokens 1024 --held-out 0"
SMALL_DFLASH = "--set num_hidden_layers=2 --set block_size=8 --set max_anchors=32"


class Study(NamedTuple):
    size: str
    drafter: str
    flags: str
    eval_conversations: int


STUDIES = {
    "eagle3-135M": Study("135M", "eagle3", "", 2),
    "dflash-135M": Study("135M", "dflash", f"{SMALL_DFLASH} --draft-vocab 8192", 2),
    "eagle3-360M": Study("360M", "eagle3", "--draft-vocab 4096", 1),
}
RUNS = {"raw": ("raw", 0), "q1": ("q1", 0), "q2": ("q2", 0), "raw-seed1": ("raw", 1)}
LEAST_SHARE = {"q2": 0.99, "q1": 0.98}

kept = kept_under(HERE / "results")


@kept
def trained(study, run):
    (size, drafter, flags, _), (codec, seed) = STUDIES[study], RUNS[run]
    arguments = (cache(size, drafter, codec), *f"{BRIEF} {flags}".split(), "--seed", seed)
    cost = draftcache("train", *arguments, "--out", HERE / study / run)
    return cost.result | {"cpu_seconds": cost.cpu_seconds}


@kept
def own_answers(size):
    """An exact cache of other conversations, as the verifier itself answers them."""
    asked = rows_file(HERE / f"asked-{size}.jsonl", slice(1, None, ASKED_EVERY[size]))
    chats = HERE / f"answers-{size}.jsonl"
    flags = ("--model", VERIFIERS[size].model, "--max-new-tokens", NEW_TOKENS)
    draftcache("regenerate", asked, *flags, "--out", chats)
    extracted(size, chats, HERE / f"answers-{size}")
    return draftcache("inspect", HERE / f"answers-{size}").result


@kept
def replayed(study, run):
    size = STUDIES[study].size
    trained(study, run)
    own_answers(size)
    arguments = HERE / study / run, HERE / f"answers-{size}"
    return measure(sys.executable, "-m", "benchmarks.replay", *arguments).result


@kept
def evaluated(study, run):
    trained(study, run)
    size, *_, conversations = STUDIES[study]
    own_answers(size)
    flags = ("--prompts", HERE / f"asked-{size}.jsonl", "--limit", conversations)
    flags += ("--max-new-tokens", NEW_TOKENS)
    return draftcache("eval", HERE / study / run, *flags).result


def report_study(study):
    size, drafter, *_ = STUDIES[study]
    heading(f"{study}, from {described(size, drafter, 'raw')['tokens']:,} tokens of mtbench101")
    for codec in LEAST_SHARE:
        found = described(size, drafter, codec)
        report(f"{codec}: smaller than bfloat16", found["plain_bytes"] / found["bytes"], "times")
        report(f"{codec}: the teacher's KL", found["teacher_kl"])
    first = replayed(study, "raw")
    report(
        f"replay, {own_answers(size)['supervised_tokens']:,} tokens: raw", acceptance_length(first)
    )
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
