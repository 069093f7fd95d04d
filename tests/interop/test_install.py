"""The package as users get it: built, installed, and run far from the checkout."""

import json
import os
import site
import subprocess
import sys
import venv
import zipfile

import pytest

from support.corpora import CHECKOUT


def call(*command, cwd):
    done = subprocess.run(
        [*map(str, command)], cwd=cwd, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel(folder):
    call("git", "clone", "-q", CHECKOUT, "clone", cwd=folder)
    call(
        sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=folder
    )  # By way of an sdist.
    (wheel,) = (folder / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert all(name.startswith(("draftcache/", "draftcache-")) for name in archive.namelist())
    return wheel


@pytest.mark.parametrize(
    "source", [built_wheel, lambda _: f"git+{CHECKOUT.as_uri()}"], ids=["wheel", "git"]
)
def test_all_stages_run_outside_the_checkout(source, tiny_verifier, tmp_path):
    home = tmp_path / "environment"
    venv.create(home)
    python = home / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps"]
    call(*install, source(tmp_path), cwd=tmp_path)
    # The dependencies are borrowed. The .pth file that finds the checkout is not read.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(os.linesep.join(site.getsitepackages()))
    where = "import draftcache.cli; print(draftcache.cli.__file__)"
    assert call(python, "-c", where, cwd=tmp_path).startswith(str(packages))

    for command in (
        "reproduce sample --out rows.jsonl",
        f"prepare draftcache:sample --limit 6 --model {tiny_verifier} --out prepared",
        "inspect prepared --html page.html",
        "extract prepared --out cache",
        "train cache --out run --max-steps 2",
        "eval run --max-new-tokens 8 --json",
    ):
        output = call(home / "bin" / "draftcache", *command.split(), cwd=tmp_path)
    assert json.loads(output)["matches_verifier"] is True
