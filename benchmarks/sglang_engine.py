"""`extract --engine sglang` beside the same SGLang's plain prefill, in the CPU time of all."""

import json
import sys

from . import harness
from .extract import LAYERS, cpu_seconds, timed_extract

WORK = harness.WORK / "sglang"
CONVERSATIONS, CHUNK = 24, 1024
PYTHON = harness.CHECKOUT / ".venv-sglang" / "bin" / "python"
SETTINGS = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_CACHE_DIR": str(WORK / "its-own"),
    "SGLANG_CPU_OMP_THREADS_BIND": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
}


def main():
    from huggingface_hub import snapshot_download

    from tests.support.network import isolation  # It needs pytest, which SGLang's Python lacks.

    harness.heading(f"SGLang: {harness.SMOLLM} on {CONVERSATIONS} rows of mtbench101, in float32")
    model = snapshot_download(harness.SMOLLM, allow_patterns=["*.json", "model.safetensors"])
    harness.draftcache(
        *("prepare", harness.corpus("conversations/mtbench101.jsonl"), "--model", model),
        *("--out", WORK / "prepared", "--limit", CONVERSATIONS, "--seed", 0, "--overwrite"),
    )
    command = (*isolation(), PYTHON, "-m", "benchmarks.sglang_engine")
    (ours, tokens), plain = (harness.measure(*command, x, env=SETTINGS).result for x in SIDES)
    harness.report("draftcache, into a cache", tokens / ours, "tokens/CPU s")
    harness.report("Plain prefill", tokens / plain, "tokens/CPU s")
    harness.report("Our share of that", 100 * plain / ours, "%", at_least=85)


def extracting():
    from draftcache.cache import ExtractOptions

    options = ExtractOptions(
        engine="sglang", device="cpu", compute_dtype="float32", layers=LAYERS, batch_tokens=CHUNK
    )
    seconds, summary = timed_extract(WORK / "prepared", WORK / "cache", options, cpu_seconds)
    return seconds, summary.tokens


def prefilling():
    """With no taps and no hook. Sorted as ours are, the samples share as many prefixes."""
    from sglang import Engine

    from draftcache.cache import open_cache

    cache = open_cache(WORK / "cache")
    prompts = sorted(sample.input_ids.tolist() for sample in cache)
    engine = Engine(
        model_path=cache.manifest.verifier.model,
        device="cpu",
        dtype="float32",
        attention_backend="torch_native",
        max_total_tokens=1 << 15,
        chunked_prefill_size=CHUNK,
        disable_prefill_cuda_graph=True,
        disable_decode_cuda_graph=True,
        skip_tokenizer_init=True,
        grammar_backend="none",
        sleep_on_idle=True,
    )
    engine.generate(input_ids=prompts[:1], sampling_params={"max_new_tokens": 0})
    engine.flush_cache()
    started = cpu_seconds()
    engine.generate(input_ids=prompts, sampling_params={"max_new_tokens": 0})
    seconds = cpu_seconds() - started
    engine.shutdown()
    return seconds


SIDES = {"ours": extracting, "plain": prefilling}

if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(SIDES[sys.argv[1]]()))
    else:
        main()
