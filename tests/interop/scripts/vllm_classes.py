"""Loads DSpark and DFlash2 exports into vLLM's own classes: VERIFIER FOLDER ANCHOR EXPORT...

Only vLLM's V2 runner serves them, and it doesn't run on a CPU. So V1 drives each as a DFlash, and
the heads are called directly, along the data's tokens. That checks the config, the tensors' names
and the arithmetic, but not V2's loop.
"""

import gc
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "benchmarks" / "peers"))

import vllm_acceptance  # It sets the environment that keeps vLLM on loopback.

# isort: split
import safetensors.torch
import torch
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.config import VllmConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models.qwen3_dflash2 import DFlash2Qwen3ForCausalLM
from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

VERIFIER, FOLDER, ANCHOR = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
IDS = torch.tensor(json.loads((FOLDER / "input_ids.json").read_text()))


def dspark(model, hidden):
    hidden = hidden[0 if model.config.sample_from_anchor else 1 :]
    previous = model.markov_embed(IDS[ANCHOR : ANCHOR + len(hidden)])
    logits = model.compute_draft_logits(hidden) + model.markov_bias(previous)
    whole = torch.full((len(hidden), model.target_vocab_size), -torch.inf)
    whole[:, model.map_draft_to_target(torch.arange(logits.shape[1]))] = logits
    return torch.cat([whole, model.compute_confidence(hidden, previous)[:, None]], 1)


def dflash2(model, hidden):
    """Each slot goes in as a block of its own, whose anchor is the data's token before it."""
    candidates, logits = model.compute_candidates(hidden[1:])
    blocks = (each[:, None] for each in (candidates, logits, hidden[1:]))
    scores = model.model.candidate_selector(*blocks, IDS[ANCHOR : ANCHOR + len(logits)])[:, 0, 0]
    whole = torch.full((len(logits), model.config.vocab_size), -torch.inf)
    return whole.scatter(1, candidates.long(), scores.log_softmax(-1))


def drafted(export):
    size, seen = json.loads(Path(export, "config.json").read_text())["block_size"], []
    llm = LLM(
        VERIFIER,
        speculative_config={
            "method": "dflash",
            "model": export,
            "num_speculative_tokens": size - 1,
        },
        dtype="float32",
        max_model_len=128,
        max_num_seqs=2,
        kv_cache_memory_bytes=1 << 26,
        enforce_eager=True,
    )
    (model,) = llm.collective_rpc(lambda worker: worker.model_runner.drafter.model)
    model.register_forward_hook(lambda _, __, hidden: seen.append(hidden[:size].clone()))
    prompt = {"prompt_token_ids": IDS[:ANCHOR].tolist()}
    (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=2), use_tqdm=False)
    assert output.outputs[0].token_ids[0] == IDS[ANCHOR]
    with torch.inference_mode():
        logits = (dspark if isinstance(model, Qwen3DSparkForCausalLM) else dflash2)(model, seen[0])
    llm.llm_engine.engine_core.shutdown()
    return logits.clone()


def main():
    VllmConfig._is_dflash_candidate_draft = lambda _: False
    GPUModelRunner._get_eagle3_aux_layers_from_config = lambda runner: (  # V2's own reading.
        get_eagle3_aux_layers_from_config(runner.speculative_config)
    )
    classes = {"DFlash2DraftModel": DFlash2Qwen3ForCausalLM}
    classes |= dict.fromkeys(["Qwen3DSparkModel", "DFlashQwen3DSparkModel"], Qwen3DSparkForCausalLM)
    classes["LlamaForCausalLM"] = ModelRegistry.models["LlamaForCausalLM"].load_model_cls()
    for name, kind in classes.items():
        ModelRegistry.register_model(name, kind)
    vllm_acceptance.mend_context_keys()
    found = {}
    for export in sys.argv[4:]:
        found[Path(export).name] = drafted(export)
        gc.collect()
        cleanup_dist_env_and_memory()
    safetensors.torch.save_file(found, FOLDER / "logits.safetensors")


if __name__ == "__main__":
    main()
