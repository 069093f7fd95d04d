"""A run whose manifest is damaged or lost keeps its checkpoints."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from support.caches import files_of, flip_bit
from support.commands import run, summary
from support.runs import command_of, rewind, tensor_file

DAMAGE = {
    "lost": Path.unlink,
    "flipped": lambda path: flip_bit(path, 300),
    "garbled": lambda path: path.write_text("rubbish"),
}


@pytest.fixture(scope="module")
def trained(tiny_cache, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    run("train", tiny_cache, "--out", out, "--max-steps", 2, "--save-every", 1, "--seed", 5)
    return out


@pytest.mark.parametrize("damage", DAMAGE)
def test_every_command_falls_back_on_the_copy(trained, tiny_cache, tmp_path, damage):
    folder = shutil.copytree(trained, tmp_path / "run")
    DAMAGE[damage](folder / "manifest.json")
    assert "manifest.json" in run("verify", folder, status=1).stderr
    assert summary("inspect", folder)["step"] == 2
    assert summary("export", folder, "--format", "hf", "--out", tmp_path / "hf")["step"] == 2
    assert "Using its copy" in run("eval", folder, "--max-new-tokens", 3, "--limit", 1).stderr
    rewind(folder)
    command = ("train", tiny_cache, "--out", folder, "--max-steps", 2, "--seed", 5)
    assert "--seed was 5" in run(*command, "--seed", 6, status=1).stderr
    assert summary(*command, "--overwrite")["resumed_from"] == 1
    assert (folder / "manifest.json").read_bytes() == (trained / "manifest.json").read_bytes()


@pytest.mark.usefixtures("version1")
@pytest.mark.parametrize(("name", "damage"), [("eagle3", "lost"), ("dflash", "flipped")])
def test_the_same_command_rescues_a_version1_run(name, damage):
    folder, command = Path("runs", name), command_of(f"runs/{name}")
    DAMAGE[damage](folder / "manifest.json")
    before = files_of(folder / "checkpoints")
    for words in (("export", folder, "--format", "hf", "--out", "hf"), ("eval", folder)):
        assert "`draftcache train` command that made it" in run(*words, status=1).stderr
    assert "Leave --overwrite out" in run(*command, "--overwrite", status=1).stderr
    assert files_of(folder / "checkpoints") == before

    assert summary(*command)["resumed_from"] == 4
    found = load_file(tensor_file(folder, 8, "weights"))
    assert_close(found, load_file(f"runs/{name}.expected.safetensors"), atol=1e-4, rtol=0)
    assert summary("verify", folder)["damage"] == []
    assert summary("export", folder, "--format", "hf", "--out", "hf")["step"] == 8


@pytest.mark.usefixtures("version1")
def test_another_command_rescues_nothing():
    Path("runs/eagle3/manifest.json").unlink()
    command = command_of("runs/eagle3")
    for flags, words in (
        (("--held-out", 0.5), "holds out other samples"),
        (("--draft-vocab", 32), "freezes another d2t"),
        (("--set", "intermediate_size=8"), "another shape"),
        (("--max-steps", 4), "another number of steps"),
        (("--max-steps", 7), "another number of steps"),
        (("--learning-rate", 0.02), "another learning rate"),
        (("--optimizer", "adamw"), "another optimizer"),
        (("--set", "unroll_steps=2"), "another number of tokens"),
    ):
        assert words in run(*command, *flags, status=1).stderr
        assert not Path("runs/eagle3/manifest.json").exists()
    said = run(*command, "--max-steps", 1, "--overwrite").stderr
    assert "checkpoint of step 4, which is discarded" in said
