"""Each exported format, read by the trainer that it is for."""

import json
from pathlib import Path

import pytest

from draftcache.cache import open_cache
from support.commands import summary
from support.environments import PEERS_PYTHON, run_python

FORMATS = ("speculators", "specforge", "modelopt")


@pytest.fixture(scope="module")
def found(tmp_path_factory, tiny_cache, tiny_verifier):
    folder = tmp_path_factory.mktemp("exports")
    exports = {
        name: summary(
            "export", tiny_cache, "--format", name, "--out", folder / name, "--draft-vocab", 30
        )
        for name in FORMATS
    }
    (folder / "exports.json").write_text(json.dumps(exports))
    script = Path(__file__).parent / "scripts" / "read_export.py"
    output = run_python(PEERS_PYTHON, script, folder / "exports.json", tiny_verifier)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("name", FORMATS)
def test_the_trainers_loader_gets_the_verifiers_states_and_our_masks(name, found, tiny_cache):
    assert found[name]["error"] < 1e-3
    masks = [sample.loss_mask.long().tolist() for sample in open_cache(tiny_cache)]
    assert sorted(found[name]["masks"]) == sorted(masks)


@pytest.mark.parametrize("name", ["speculators", "specforge"])
def test_the_vocabulary_is_the_one_that_the_trainer_would_choose(name, found):
    assert found[name]["maps_match"]


def test_speculators_learns_from_it(found):
    losses = found["speculators"]["losses"]
    assert 0 < losses[-1] < 0.9 * losses[0]
