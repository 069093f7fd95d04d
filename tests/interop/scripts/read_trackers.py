"""Trains, stops, goes on, and prints what each tracker's own library then finds."""

import json
import os
import signal
import sys
from pathlib import Path

from draftcache.core import DraftcacheError
from draftcache.train import TrainOptions, train
from draftcache.train.trainer import Trainer

cache, out = map(Path, sys.argv[1:])
os.environ |= {"WANDB_MODE": "offline", "MLFLOW_TRACKING_URI": f"sqlite:///{out}.db"}
options = TrainOptions(max_steps=6, batch_tokens=200, wandb=True, mlflow=True, tensorboard=True)
train_step = Trainer.train_step


def stopping(trainer):
    if trainer.step == 2:
        signal.raise_signal(signal.SIGTERM)
    return train_step(trainer)


Trainer.train_step = stopping
try:
    train(cache, out, options)
except DraftcacheError:
    train(cache, out, options)


def from_mlflow():
    from mlflow import MlflowClient

    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("draftcache").experiment_id])
    for run in runs:
        history = client.get_metric_history(run.info.run_id, "train/loss")
        yield from ((run.info.run_id, each.step, each.value) for each in history)


def from_wandb():
    """Offline, each start leaves a file of records, which `wandb sync` joins by the run's id."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(out.glob("wandb/offline-run-*/run-*.wandb")):
        for record in map(Record.FromString, leveldb_records(path.read_bytes())):
            row = {
                "/".join(x.nested_key) or x.key: json.loads(x.value_json)
                for x in record.history.item
            }
            if "train/loss" in row:
                yield path.stem, row["step"], row["train/loss"]


def leveldb_records(data):
    """Seven bytes head the file, and each record. These files are less than one block."""
    at = 7
    while at < len(data):
        size = int.from_bytes(data[at + 4 : at + 6], "little")
        yield data[at + 7 : (at := at + 7 + size)]


def from_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(out / "tensorboard")).Reload()
    return (("", each.step, each.value) for each in events.Scalars("train/loss"))


print(json.dumps([sorted(each()) for each in (from_mlflow, from_wandb, from_tensorboard)]))
