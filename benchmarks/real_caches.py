"""Caches of mtbench101 from real verifiers. Each is made once, and shared by the benchmarks."""

from typing import NamedTuple

from .harness import SMOLLM, WORK, corpus, draftcache, kept_under

HERE = WORK / "caches"
SOURCE = "conversations/mtbench101.jsonl"


class Verifier(NamedTuple):
    model: str
    every: int
    """Rows are sorted by task, so taking every few keeps them all."""
    drafters: tuple[str, ...] = ("eagle3",)


VERIFIERS = {
    "135M": Verifier(SMOLLM, 6, ("eagle3", "dflash")),
    "360M": Verifier("HuggingFaceTB/SmolLM2-360M-Instruct", 20),
    "1.7B": Verifier("HuggingFaceTB/SmolLM2-1.7B-Instruct", 30),
}

kept = kept_under(HERE / "results")


def rows_file(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(corpus(SOURCE).read_text().splitlines(keepends=True)[rows]))
    return path


def extracted(size, chats, out):
    """With the taps of every drafter that is trained for this verifier."""
    model, _, drafters = VERIFIERS[size]
    draftcache("prepare", chats, "--model", model, "--out", f"{out}-prepared")
    flags = [each for drafter in drafters for each in ("--drafter", drafter)]
    return draftcache("extract", f"{out}-prepared", *flags, "--out", out).result


def prepared(size):
    return HERE / size / "all-prepared"


def cache(size, drafter="eagle3", codec="raw"):
    """The folder of a cache that has this drafter's taps alone."""
    described(size, drafter, codec)
    return HERE / size / f"{drafter}-{codec}"


@kept
def described(size, drafter, codec):
    out = HERE / size / f"{drafter}-{codec}"
    if codec == "raw":
        all_taps(size)
        reuse = ("--reuse", HERE / size / "all")
        draftcache("extract", prepared(size), "--drafter", drafter, *reuse, "--out", out)
    else:
        draftcache("recode", cache(size, drafter), "--codec", codec, "--out", out)
    return draftcache("inspect", out).result


@kept
def all_taps(size):
    chats = rows_file(HERE / size / "chats.jsonl", slice(0, None, VERIFIERS[size].every))
    return extracted(size, chats, HERE / size / "all")
