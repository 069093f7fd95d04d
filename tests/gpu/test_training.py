"""Training, decoding and regeneration on CUDA."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close

from draftcache.core.store import Store
from draftcache.train import EvalOptions, TrainOptions, evaluate, train
from draftcache.train.batch import Batch
from draftcache.train.metrics import read_metrics
from draftcache.train.run.folder import Run
from draftcache.train.trainer import Trainer
from support import drafters
from support.commands import run

SETTINGS = {"eagle3": {}, "dflash": {"num_hidden_layers": 2, "block_size": 4, "max_anchors": 64}}
SETTINGS |= dict.fromkeys(["dspark", "dflash2"], SETTINGS["dflash"])
each_drafter = pytest.mark.parametrize("name", SETTINGS)


def options(name, **changes):
    return TrainOptions(drafter=name, settings=SETTINGS[name], batch_tokens=400, **changes)


def on_cuda(batch):
    return Batch(*(v.cuda() if torch.is_tensor(v) else v for v in vars(batch).values()))


@each_drafter
@pytest.mark.parametrize("loss", ["kl", "lk"])
def test_a_drafter_learns_and_then_speculates(tiny_cache, tmp_path, name, loss):
    train(tiny_cache, tmp_path / "run", options(name, loss=loss, epochs=2))
    assert Run(Store(tmp_path / "run")).manifest.hyperparameters.precision == "bfloat16"
    first, last = (each for each in read_metrics(tmp_path / "run") if each.split == "held_out")
    assert last.loss < first.loss
    run("export", tmp_path / "run", "--format", "hf", "--out", tmp_path / "hf")

    def decoded(**changes):
        return evaluate(tmp_path / "run", None, EvalOptions(max_new_tokens=24, **changes))

    assert decoded().acceptance_by_position == decoded(device="cpu").acceptance_by_position
    for dtype in ("float32", "bfloat16", "float16"):
        assert decoded(compute_dtype=dtype).matches_verifier
    assert decoded(temperature=1.0).generated_tokens > 0


@pytest.fixture
def deterministic_kernels():
    """Otherwise two runs differ by rounding, whether or not one was resumed."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@each_drafter
@pytest.mark.usefixtures("deterministic_kernels")
def test_resuming_is_exact(tiny_cache, tmp_path, monkeypatch, name):
    ten, train_step = options(name, max_steps=10, save_every=2, train_head=True), Trainer.train_step
    steps = iter(range(10))

    def copy_in_step_eight(*given):
        if next(steps, None) == 7:
            shutil.copytree(tmp_path / "whole", tmp_path / "stopped")
        return train_step(*given)

    monkeypatch.setattr(Trainer, "train_step", copy_in_step_eight)
    train(tiny_cache, tmp_path / "whole", ten)
    assert train(tiny_cache, tmp_path / "stopped", ten).resumed_from == 6
    resumed, whole = (Run(Store(tmp_path / each)).drafter()[0] for each in ("stopped", "whole"))
    assert_close(resumed.tensors, whole.tensors, rtol=0, atol=0)


@each_drafter
def test_a_long_sample_builds_no_dense_scores(name):
    length, drafter = 16_384, drafters.random_drafter(name, head_dim=64).cuda()
    batch = on_cuda(drafters.batch_of(drafters.sample("1" * length)).drawn(drafter.most_anchors))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.bfloat16):
        score = drafter(batch, drafters.teacher_for(drafter))
    score.loss.backward()
    one_step_of_dense_scores = drafter.config.num_attention_heads * length**2 * 2
    assert torch.cuda.max_memory_allocated() - before < one_step_of_dense_scores / 2


def test_regenerated_answers_are_those_of_the_cpu(tiny_verifier, tiny_chats, tmp_path):
    answers = []
    for device in ("cpu", "cuda"):
        out = tmp_path / f"{device}.jsonl"
        flags = ("--model", tiny_verifier, "--max-new-tokens", 6, "--limit", 8, "--device", device)
        run("regenerate", tiny_chats, *flags, "--out", out)
        answers.append([json.loads(line) for line in out.open()])
    assert answers[0] == answers[1] != []
