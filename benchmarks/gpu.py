"""Checks the CUDA paths against the plain loop and the CPU, then times extraction and training.

The verifier has random weights in Llama-3.1-8B's shape. It needs no network, and draftcache need
not be installed. `--tiny` runs the same steps at a toy size, on a CPU if there is no GPU.
"""

import argparse
import copy
import importlib.machinery
import importlib.util
import json
import os
import random
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from .extract import operations, plain_loop, timed_extract
from .harness import CHECKOUT, WORK, heading, report

CODECS = ("q4", "q8", "lossless", "raw")
COMPARED_SAMPLES = 16
WORST_MEAN_ERROR = 0.05  # Rounding to bfloat16 adds up over 32 layers of random weights.
DRAFTERS = {"eagle3": "EAGLE-3", "dflash": "DFlash"}
WORST_TRAINING_ERRORS = {"float32": 0.002, "bfloat16": 0.1}


@dataclass(frozen=True)
class Size:
    config: dict
    tokens: int
    lengths: tuple[int, int]
    shard_tokens: int
    matrix: int
    steps: int


LLAMA_8B = Size(
    config={
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    tokens=500_000,
    lengths=(256, 2048),
    shard_tokens=65_536,
    matrix=8192,
    steps=30,
)
TINY = Size(
    config={
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    tokens=4000,
    lengths=(40, 160),
    shard_tokens=1500,
    matrix=256,
    steps=3,
)
# Heads as wide as a real model's, so that a GPU takes the same attention kernels.
SMALL = replace(
    TINY,
    config=TINY.config | {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1},
    tokens=300,
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument(
        "--work", type=Path, default=WORK, help="a folder on a disk with 50 GB free"
    )
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    _import_from_checkout()
    import torch

    if not (arguments.tiny or torch.cuda.is_available()):
        sys.exit("torch finds no GPU. Add --tiny to run this on a CPU.")
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work) as work:
        _run(TINY if arguments.tiny else LLAMA_8B, Path(work))


def _import_from_checkout():
    """The checkout's folders are the package's, so one path entry stands in for installing it."""
    spec = importlib.machinery.ModuleSpec("draftcache", None, is_package=True)
    spec.submodule_search_locations = [str(CHECKOUT)]
    sys.modules["draftcache"] = importlib.util.module_from_spec(spec)


def _run(size, work):
    import torch

    from draftcache.cache import ExtractOptions, open_cache
    from draftcache.core.devices import pick_device, release_memory

    device = pick_device()
    heading(f"gpu: {torch.cuda.get_device_name() if device.type == 'cuda' else 'no GPU'}")
    _check_training_against_the_cpu(device, work / "small")
    model = _make_verifier(size, device, work / "verifier")
    samples = _make_samples(size)
    _check_against_the_plain_loop(model, samples[:COMPARED_SAMPLES], work)
    work_a_token = operations(model, samples, computed_tokens=1)
    del model
    release_memory()
    rate = _matrix_rate(size.matrix, device)
    report("Matrix rate in bfloat16", rate / 1e12, "TFLOP/s")

    prepared = _prepare(samples, work, "prepared")
    for codec in CODECS:
        options = ExtractOptions(codec=codec, shard_tokens=size.shard_tokens)
        seconds, summary = timed_extract(prepared, work / "cache", options, time.perf_counter)
        speed, goal = summary.stored_tokens / seconds, 40_000 if size is LLAMA_8B else None
        report(f"Extraction, {codec}", speed, "tokens/s", at_least=goal)
        report("  share of the matrix rate", 100 * speed * work_a_token / rate, "%")
        report("  into the cache", summary.bytes / seconds / 1e6, "MB/s")
    assert len(open_cache(work / "cache")) == len(samples)

    _train("eagle3", size, work)
    _evaluate(work / "eagle3")
    _train("dflash", size, work)


def _train(drafter, size, work):
    from draftcache.core.devices import release_memory
    from draftcache.train import TrainOptions, train

    options = TrainOptions(drafter=drafter, max_steps=size.steps)
    trained = train([work / "cache"], work / drafter, options)
    assert (trained.steps, trained.skipped_steps) == (size.steps, 0), trained
    report(f"Training {DRAFTERS[drafter]} on three taps", trained.tokens_per_second, "tokens/s")
    release_memory()


def _evaluate(run):
    """Random weights leave nothing to accept, but the output must still be the verifier's."""
    from draftcache.core.devices import release_memory
    from draftcache.prep import SelectOptions
    from draftcache.train import EvalOptions, evaluate

    result = evaluate(run, None, EvalOptions(max_new_tokens=32), selection=SelectOptions(limit=2))
    report("Decoded tokens that are not the verifier's", len(result.faults), at_most=0)
    if not result.matches_verifier:
        sys.exit(f"Speculative decoding changed the output: {result.faults[0]}.")
    release_memory()


def _make_verifier(size, device, folder):
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **size.config,
        max_position_embeddings=8192,
        rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder, max_shard_size="5GB")
    words = models.WordLevel({f"t{id_}": id_ for id_ in range(config.vocab_size)}, unk_token="t0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), eos_token="t2"
    )
    tokenizer.save_pretrained(folder)
    return model


def _make_samples(size):
    """Random tokens. Every other sample opens with one system prompt, so trees are tested too."""
    import torch

    rng, vocabulary = random.Random(0), range(3, size.config["vocab_size"])
    system = rng.choices(vocabulary, k=size.lengths[0] // 4)
    samples, tokens = [], 0
    while tokens < size.tokens:
        own = rng.choices(vocabulary, k=rng.randint(*size.lengths))
        samples.append(torch.tensor(system + own if len(samples) % 2 else own))
        tokens += len(samples[-1])
    return samples


def _prepare(samples, work, name):
    from draftcache.prep import PrepareOptions, prepare

    with (work / f"{name}.jsonl").open("w") as rows:
        for ids in samples:
            mask = [int(position >= len(ids) // 3) for position in range(len(ids))]
            print(json.dumps({"input_ids": ids.tolist(), "loss_mask": mask}), file=rows)
    options = PrepareOptions(model=str(work / "verifier"), workers=1)
    prepare([str(work / f"{name}.jsonl")], work / name, options)
    return work / name


def _check_against_the_plain_loop(model, samples, work):
    import torch

    from draftcache.cache import ExtractOptions, extract, open_cache

    # Three batches or more, so that some sample is cut between two.
    options = ExtractOptions(batch_tokens=sum(map(len, samples)) // 3)
    layers = extract(_prepare(samples, work, "few"), work / "compared", options).layers
    plain_loop(model, samples[:1], layers, work / "plain")  # Warms the kernels up.
    started = time.perf_counter()
    plain_loop(model, samples, layers, work / "plain")
    report("The plain loop", sum(map(len, samples)) / (time.perf_counter() - started), "tokens/s")

    errors = []
    for number, sample in enumerate(open_cache(work / "compared")):
        plain = torch.load(work / "plain" / f"{number}.pt", weights_only=True)
        for found, expected in ((sample.taps, plain["taps"]), (sample.final, plain["final"])):
            gaps = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
            errors.append(gaps.mean(0).max())
    worst = float(torch.stack(errors).max())
    report("Error against it, worst sample and tap", worst, at_most=WORST_MEAN_ERROR)
    if len(errors) != 2 * len(samples) or not worst <= WORST_MEAN_ERROR:
        sys.exit("The cache does not hold the plain loop's states.")
    for name in ("plain", "compared"):
        shutil.rmtree(work / name)


def _check_training_against_the_cpu(device, work):
    """One batch of a q4 cache, so that encoding and decoding on the device are checked too."""
    import torch

    from draftcache.cache import ExtractOptions, extract

    _make_verifier(SMALL, device, work / "verifier")
    cache, cpu = work / "cache", torch.device("cpu")
    extract(_prepare(_make_samples(SMALL), work, "prepared"), cache, ExtractOptions(codec="q4"))
    for name, title in DRAFTERS.items():
        drafter = _random_drafter(name, cache)
        expected = _loss_and_gradients(drafter, cache, cpu, torch.float32)
        for dtype, limit in WORST_TRAINING_ERRORS.items():
            found = _loss_and_gradients(drafter, cache, device, getattr(torch, dtype))
            errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
            worst = float(torch.stack(errors).max())
            report(f"{title} in {dtype}: worst error in loss or a gradient", worst, at_most=limit)
            if not worst <= limit:
                sys.exit(f"{title} learns otherwise on {device} than in float32 on the CPU.")


def _random_drafter(name, cache):
    """A new drafter's blocks are the identity, which would leave most gradients at zero."""
    import torch

    from draftcache.train import TrainOptions
    from draftcache.train.data import Corpus
    from draftcache.train.drafters import drafter_class
    from draftcache.train.drafters.build import config_for, new_drafter

    corpus = Corpus([cache], None, torch.device("cpu"))
    config = config_for(name, TrainOptions(), corpus, None)
    verifier, vocabulary = corpus.caches[0].verifier_weights(), torch.arange(config.vocab_size)
    drafter = new_drafter(drafter_class(name), config, verifier, vocabulary, seed=0)
    for weight in drafter.trained_weights().values():
        weight.data += 0.02 * torch.randn_like(weight)
    return drafter


def _loss_and_gradients(drafter, cache, device, dtype):
    import numpy as np
    import torch

    from draftcache.train.data import Corpus
    from draftcache.train.losses import Teacher
    from draftcache.train.sampler import Planned

    drafter, corpus = copy.deepcopy(drafter).to(device), Corpus([cache], None, device)
    teacher = Teacher(corpus.caches[0].verifier_weights(), drafter.vocabulary, "kl", dtype)
    batch = corpus.batch(Planned(np.arange(len(corpus)))).drawn(drafter.most_anchors)
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        loss = drafter(batch, teacher).loss
    loss.backward()
    return [loss.detach().cpu(), *(each.grad.cpu() for each in drafter.trained_weights().values())]


def _matrix_rate(side, device, repeats=200):
    """Long enough for a GPU to settle at the clock that it holds under load."""
    import torch

    square = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    for _ in range(2):  # The first round warms up.
        started = time.perf_counter()
        for _ in range(repeats):
            product = square @ square.T
        product[0, 0].item()  # Waits for the GPU.
    return 2 * side**3 * repeats / (time.perf_counter() - started)


if __name__ == "__main__":
    main()
