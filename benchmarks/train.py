"""Training speed and peak memory beside speculators' models, on real SmolLM2 states.

Both sides have the same sizes, samples, batch size, precision, loss, optimizer and trainable
weights. Each runs in a process of its own on one thread, and its start-up is not counted.
Name drafters on the command line to run only those.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from draftcache.cache import CacheExportOptions, ExtractOptions, export_cache, extract, open_cache
from draftcache.core.devices import has_native_bfloat16
from draftcache.prep import PrepareOptions, SelectOptions, prepare
from draftcache.train import TrainOptions, train

from .harness import PEERS_PYTHON, SMOLLM, WORK, corpus, heading, measure, report

HERE = WORK / "train"
CONVERSATIONS = {"eagle3": 24, "dflash": 8}
VOCABULARY = {"eagle3": 8192, "dflash": 49_152}
# Each drafter, the one whose inputs it shares, and the size of its block.
DRAFTERS = {
    "eagle3": ("eagle3", None),
    "dflash": ("dflash", 16),
    "dspark": ("dflash", 7),
    "dflash2": ("dflash", 8),
}
BATCH_TOKENS = 1024  # speculators' EAGLE-3 is slower at both half and twice this.
ANCHORS_PER_SAMPLE = 32

PRECISION = "bfloat16" if has_native_bfloat16(torch.device("cpu")) else "float32"
OPTIMIZER = "muon"  # Each side's default.


def build_inputs(drafter):
    source, folder = corpus("conversations/mtbench101.jsonl"), HERE / drafter
    options = PrepareOptions(model=SMOLLM, workers=1, max_length=BATCH_TOKENS)
    chosen = SelectOptions(limit=CONVERSATIONS[drafter], seed=0)
    prepare([str(source)], folder / "prepared", options, chosen, overwrite=True)
    extract(folder / "prepared", folder / "cache", ExtractOptions(drafter=drafter), overwrite=True)
    kept = CacheExportOptions(draft_vocab=VOCABULARY[drafter])
    export_cache(folder / "cache", folder / "export", "speculators", kept, overwrite=True)


def anchors_a_batch():
    lengths = open_cache(HERE / "dflash" / "cache").lengths
    return round(ANCHORS_PER_SAMPLE * BATCH_TOKENS / lengths.mean())


def train_ours(drafter):
    """One epoch of `train`, timed from its first forward pass to its last update. Prints JSON."""
    inputs, block = DRAFTERS[drafter]
    cache, times, weights = HERE / inputs / "cache", [], {}

    def start(*_):
        times.append(time.process_time())
        first_pass.remove()

    def updated(optimizer, *_):
        times.append(time.process_time())
        groups = optimizer.param_groups
        weights[optimizer] = sum(weight.numel() for group in groups for weight in group["params"])

    first_pass = torch.nn.modules.module.register_module_forward_pre_hook(start)
    register_optimizer_step_post_hook(updated)
    options = TrainOptions(
        drafter=drafter,
        draft_vocab=VOCABULARY[inputs],
        settings=block and {"max_anchors": ANCHORS_PER_SAMPLE, "block_size": block},
        batch_tokens=BATCH_TOKENS,
        optimizer=OPTIMIZER,
        compute_dtype=PRECISION,
        loss="kl",
        held_out=0,
        epochs=1,
    )
    with tempfile.TemporaryDirectory(dir=HERE) as out:
        train(cache, out, options)
    counts = {"tokens": int(open_cache(cache).lengths.sum()), "weights": sum(weights.values())}
    print(json.dumps(counts | {"cpu_seconds": times[-1] - times[0]}))


def measure_theirs(drafter):
    inputs, block = DRAFTERS[drafter]
    if drafter == "eagle3":
        flags = "--fc-norm --no-norm-before-fc --no-norm-before-residual --full-attention-indices 0"
    else:
        flags = (
            f"--max-anchors {anchors_a_batch()} --mask-token-id 0 --block-size {block}"
            " --per-position-loss-weight fixed-exp-decay --full-attention-indices 0 1 2 3 4"
        )
    return measure(
        PEERS_PYTHON,
        Path(__file__).parent / "peers" / "speculators_train.py",
        HERE / inputs / "export",
        *("--speculator-type", drafter, "--loss-fn", "kl_div", "--epochs", 1),
        *("--optimizer", OPTIMIZER, "--total-seq-len", BATCH_TOKENS),
        *("--hidden-states-dtype", PRECISION, *flags.split()),
    )


def compare(drafter):
    ours = measure(sys.executable, "-m", "benchmarks.train", drafter, "ours")
    theirs = measure_theirs(drafter)
    assert ours.result["weights"] == theirs.result["weights"], (ours.result, theirs.result)
    rates = []
    for side, cost in (("draftcache", ours), ("speculators", theirs)):
        rates.append(cost.result["tokens"] / cost.result["cpu_seconds"])
        report(f"{drafter}: {side}", rates[-1], "tokens/CPU s")
        report(f"{drafter}: {side}, peak memory", cost.peak_bytes / 1e6, "MB")
    report(f"{drafter}: speed against speculators", rates[0] / rates[1], "times", at_least=1.5)
    memory = ours.peak_bytes / theirs.peak_bytes
    report(f"{drafter}: memory against speculators", memory, "times", at_most=1)


def main(drafters):
    heading(f"Training: {PRECISION}, {OPTIMIZER}, {BATCH_TOKENS:,} tokens a batch")
    for inputs in {DRAFTERS[drafter][0] for drafter in drafters}:
        measure(sys.executable, "-m", "benchmarks.train", inputs, "inputs")
    for drafter in drafters:
        compare(drafter)


if __name__ == "__main__":
    # Linux hands a process's peak memory down to its children, so this one must stay small.
    match sys.argv[1:]:
        case [drafter, "inputs"]:
            build_inputs(drafter)
        case [drafter, "ours"]:
            train_ours(drafter)
        case drafters:
            main(drafters or DRAFTERS)
