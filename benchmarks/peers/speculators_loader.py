"""Times speculators' loader on the samples and batches in a file. Runs in .venv-peers."""

import json
import shutil
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from safetensors.torch import save_file
from speculators.models.eagle3.data import shift_batch
from speculators.train.data import ArrowDataset, CollateFn


def write_their_format(samples, folder):
    shutil.rmtree(folder, ignore_errors=True)
    columns = {
        "input_ids": [each["input_ids"].tolist() for each in samples],
        "loss_mask": [each["loss_mask"].long().tolist() for each in samples],
        "seq_len": [len(each["input_ids"]) for each in samples],
    }
    Dataset.from_dict(columns).with_format("torch").save_to_disk(folder)
    (folder / "hidden_states").mkdir()
    for row, each in enumerate(samples):
        tensors = {"token_ids": each["input_ids"], "hidden_states": each["states"]}
        save_file(tensors, folder / "hidden_states" / f"hs_{row}.safetensors")


def main(path):
    work = torch.load(path, weights_only=True)
    folder, hidden = path.with_name("speculators"), work["samples"][0]["states"].shape[-1]
    write_their_format(work.pop("samples"), folder)
    dataset = ArrowDataset(max_len=work["batch_tokens"], datapath=folder, on_missing="raise")
    collate = CollateFn(work["batch_tokens"], hidden, preprocess=shift_batch)
    seconds = []
    for batches in work["epochs"]:
        started = time.process_time()
        for batch in batches:
            assert collate([dataset[row] for row in batch])["error_records"] == 0
        seconds.append(time.process_time() - started)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
