"""Serves exported drafters in vLLM, one after another, and counts what its verifier accepts.

Runs in vLLM's environment, greedily and in float32. The last line of output is a JSON list with
one entry an export: acceptance_length, drafts, accepted, and each prompt's generated ids.
"""

import argparse
import gc
import json
import os
from pathlib import Path

# Loopback only, no usage statistics, and the engine in this process, where we can reach it.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
}

import safetensors.torch
import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Model
from vllm.platforms import current_platform

ROOM_FOR_DRAFTS = 64
ARCHITECTURES = (
    "LlamaForCausalLM",
    "LlamaForCausalLMEagle3",
    "Eagle3LlamaForCausalLM",
    "DFlashDraftModel",
)


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verifier")
    parser.add_argument("prompts", type=Path, help="A JSON list of lists of token ids.")
    parser.add_argument("exports", nargs="+", metavar="EXPORT[:SPECULATIVE_TOKENS]")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--kv-cache-bytes", type=int, default=1 << 30)
    parser.add_argument("--logits", type=Path, help="Save the first prompt's draft logits here.")
    return parser.parse_args()


def mend_context_keys():
    """The CPU build's kernel gives every DFlash layer's context keys layer 0's `k_norm` weight."""
    grouped = DFlashQwen3Model._normalize_context_k

    def by_layer(self, keys):
        weights, normed = self._k_norm_weights, []
        for layer, its_keys in enumerate(keys.split(1)):
            self._k_norm_weights = weights[layer : layer + 1]
            normed.append(grouped(self, its_keys))
        self._k_norm_weights = weights
        return torch.cat(normed)

    DFlashQwen3Model._normalize_context_k = by_layer


def speculative_config(export):
    folder, _, count = export.partition(":")
    config = json.loads(Path(folder, "config.json").read_text())
    method = "dflash" if "block_size" in config else "eagle3"
    usual = config["block_size"] - 1 if method == "dflash" else 3
    return {"method": method, "model": folder, "num_speculative_tokens": int(count or usual)}


def record_draft_logits(llm):
    seen = []

    def listen(worker):
        drafter = worker.model_runner.drafter.model
        compute = drafter.compute_logits

        def recording(*arguments):
            logits = compute(*arguments)
            seen.append(logits.clone())
            return logits

        drafter.compute_logits = recording
        return lambda: delattr(drafter, "compute_logits")

    (stop,) = llm.collective_rpc(listen)
    return seen, stop


def serve(export, prompts, told):
    llm = LLM(
        told.verifier,
        speculative_config=speculative_config(export),
        dtype="float32",
        max_model_len=max(map(len, prompts)) + told.max_new_tokens + ROOM_FOR_DRAFTS,
        max_num_seqs=16,
        kv_cache_memory_bytes=told.kv_cache_bytes,
        enforce_eager=True,
        disable_log_stats=False,
    )
    greedy = SamplingParams(temperature=0, max_tokens=told.max_new_tokens)
    first, *others = ({"prompt_token_ids": prompt} for prompt in prompts)
    logits, stop_recording = record_draft_logits(llm)
    outputs = llm.generate(first, greedy, use_tqdm=False)
    stop_recording()
    outputs += llm.generate(others, greedy, use_tqdm=False)

    counters = {each.name: each.value for each in llm.get_metrics() if hasattr(each, "value")}
    drafts = counters["vllm:spec_decode_num_drafts"]
    accepted = counters["vllm:spec_decode_num_accepted_tokens"]
    llm.llm_engine.engine_core.shutdown()
    return torch.cat(logits), {
        "acceptance_length": 1 + accepted / drafts,
        "drafts": drafts,
        "accepted": accepted,
        "outputs": [list(output.outputs[0].token_ids) for output in outputs],
    }


def main():
    told = parse()
    prompts = json.loads(told.prompts.read_text())
    for name in ARCHITECTURES:  # Until its class is loaded, vLLM inspects each in a new process.
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    if current_platform.is_cpu():
        mend_context_keys()
    logits, results = {}, []
    for export in told.exports:
        logits[export], result = serve(export, prompts, told)
        results.append(result)
        gc.collect()
        cleanup_dist_env_and_memory()
    if told.logits:
        safetensors.torch.save_file(logits, told.logits)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
