"""Reads an exported cache with its trainer's own code, and prints what it found as JSON.

Runs in the peers' environment: read_export.py EXPORT_SUMMARIES_JSON VERIFIER
Every error is the largest difference from a live forward pass of the verifier.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

MAX_LENGTH = 512


def errors(verifier, input_ids, taps, streams, logits):
    live = verifier(input_ids.reshape(1, -1), output_hidden_states=True)
    expected = torch.cat([live.hidden_states[stream] for stream in streams], dim=-1)
    found = [(taps, expected), (logits, live.logits)]
    return max(float((ours - theirs).abs().max()) for ours, theirs in found if ours is not None)


def speculators(export, verifier):
    from speculators.losses import resolve_loss_config
    from speculators.models.eagle3 import Eagle3DraftModel
    from speculators.models.eagle3.data import shift_batch
    from speculators.train.config.schema import TrainConfig
    from speculators.train.data import ArrowDataset, CollateFn
    from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution

    told = TrainConfig.resolve(" ".join(export["settings"]).split()).flatten()
    folder, size = Path(told["data_path"]), told["draft_vocab_size"]
    items = list(map(ArrowDataset(MAX_LENGTH, folder, on_missing="raise").__getitem__, range(40)))
    d2t, t2d = (torch.from_numpy(np.load(folder / f"{n}-{size}.npy")) for n in ("d2t", "t2d"))
    counts = torch.load(folder / "token_freq.pt", weights_only=True)
    own_maps = build_vocab_mappings_from_distribution(counts, size, len(t2d))

    config = AutoConfig.from_pretrained(told["verifier_name_or_path"], num_hidden_layers=1)
    model = Eagle3DraftModel.from_training_args(
        config, t2d, d2t, **told | {"draft_attn_impl": "sdpa"}
    )
    worst = 0.0
    for item in items:
        normed = model.verifier_norm(item["verifier_last_hidden_states"])
        found = item["hidden_states"], model.target_layer_ids, verifier.lm_head(normed)
        worst = max(worst, errors(verifier, item["input_ids"], *found))

    collate = CollateFn(MAX_LENGTH, config.hidden_size, 3, torch.float32, shift_batch)
    batch = {name: each for name, each in collate(items[:6]).items() if torch.is_tensor(each)}
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 3e-3)
    losses = []
    for _ in range(5):
        _, loss, _ = model(**batch, loss_config=resolve_loss_config("kl_div", "eager"))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {
        "masks": [item["loss_mask"].tolist() for item in items],
        "error": worst,
        "maps_match": all(map(torch.equal, (d2t, t2d), own_maps)),
        "losses": losses,
    }


def specforge(export, verifier):
    from specforge.algorithms.common import dflash_family_data as dflash
    from specforge.algorithms.eagle3 import data as eagle3
    from specforge.runtime.data_plane.feature_store import load_feature_file
    from specforge.runtime.data_plane.offline_reader import OfflineManifestReader
    from specforge.training.vocab_mapping import count_effective_feature_tokens

    keys = ("input_ids", "loss_mask", "hidden_state", "aux_hidden_state", "hidden_states")
    reader = OfflineManifestReader(export["out"], feature_keys=keys, validate_files=True)
    streams, worst, masks = [layer + 1 for layer in export["layer_ids"]], 0.0, []
    for reference in reader:
        raw = load_feature_file(reference.feature_store_uri.removeprefix("file://"))
        one, other = (each.normalize_offline_sample(raw, MAX_LENGTH) for each in (eagle3, dflash))
        logits = verifier.lm_head(one["target"])
        worst = max(
            worst,
            errors(verifier, one["input_ids"], one["hidden_state"], streams, logits),
            errors(verifier, other["input_ids"], other["hidden_states"], streams, None),
        )
        masks.append(other["loss_mask"][0].tolist())

    counts = count_effective_feature_tokens(
        export["out"], max_length=MAX_LENGTH, target_vocab_size=verifier.config.vocab_size
    )
    maps = torch.load(Path(export["out"], "vocab_mapping/vocab_mapping.pt"), weights_only=True)
    kept = (maps["d2t"] + torch.arange(len(maps["d2t"]))).tolist()
    best = sum(count for _, count in counts.most_common(len(kept)))
    matches = sum(counts[token] for token in kept) == best and bool(maps["t2d"][kept].all())
    return {"masks": masks, "error": worst, "maps_match": matches}


def modelopt(export, verifier):
    from modelopt.torch.speculative.eagle.utils import OfflineSupervisedDataset

    dataset = OfflineSupervisedDataset(
        sorted(Path(export["out"]).rglob("*.pt")), answer_only_loss=True
    )
    streams, worst, masks = [layer + 1 for layer in export["layer_ids"]], 0.0, []
    for item in map(dataset.__getitem__, range(len(dataset))):
        assert not item["base_hidden_prenorm"]
        logits = verifier.lm_head(item["base_model_hidden_states"])
        found = item["aux_hidden_states"], streams, logits
        worst = max(worst, errors(verifier, item["input_ids"], *found))
        masks.append(item["loss_mask"].tolist())
    return {"masks": masks, "error": worst}


if __name__ == "__main__":
    exports = json.loads(Path(sys.argv[1]).read_text())
    verifier = AutoModelForCausalLM.from_pretrained(sys.argv[2]).requires_grad_(False)
    readers = {reader.__name__: reader for reader in (speculators, specforge, modelopt)}
    print(json.dumps({name: readers[name](each, verifier) for name, each in exports.items()}))
