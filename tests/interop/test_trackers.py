"""The real Weights & Biases, MLflow and TensorBoard, offline."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from draftcache.train.metrics import read_metrics
from support.network import isolation

SCRIPT = Path(__file__).parent / "scripts" / "read_trackers.py"


def test_a_resumed_run_is_one_run_in_each(tiny_cache, tmp_path):
    command = [*isolation(), sys.executable, SCRIPT, tiny_cache, tmp_path / "run"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Resuming after step 3" in done.stderr
    expected = [each.loss for each in read_metrics(tmp_path / "run") if each.split == "train"]
    for found in json.loads(done.stdout.splitlines()[-1]):
        ids, steps, losses = zip(*found, strict=True)
        assert (len({*ids}), steps) == (1, (1, 2, 3, 4, 5, 6))
        assert losses == pytest.approx(expected)
