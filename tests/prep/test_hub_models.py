import re

import httpx
import huggingface_hub
import pytest
from huggingface_hub import errors

from draftcache.core import DraftcacheError
from draftcache.prep.hub_models import model_json, resolve_model
from support.corpora import SMOLLM


def test_a_hub_id_resolves_to_a_commit_that_can_be_asked_for():
    name, commit = resolve_model(SMOLLM)
    assert name == SMOLLM
    assert re.fullmatch("[0-9a-f]{40}", commit)
    assert resolve_model(f"{SMOLLM}@{commit}") == (name, commit)
    assert model_json(name, commit, "config.json")["hidden_size"] == 576


def test_a_folder_resolves_to_its_absolute_path(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("[1")
    monkeypatch.chdir(tmp_path.parent)
    assert resolve_model(tmp_path.name) == (str(tmp_path.resolve()), None)
    assert model_json(str(tmp_path), None, "generation_config.json") == {}
    with pytest.raises(DraftcacheError, match="not a JSON object"):
        model_json(str(tmp_path), None, "config.json")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "Accept its terms"),
        (errors.RepositoryNotFoundError, "There is no model"),
        (errors.RevisionNotFoundError, "has no revision v9"),
        (errors.RemoteEntryNotFoundError, "holds none of"),
        (errors.HfHubHTTPError, "the hub did not serve it"),
    ],
)
def test_the_hubs_refusals_are_explained(monkeypatch, error, message):
    def refuse(*_, **__):
        raise error("No.", response=httpx.Response(404, request=httpx.Request("GET", "/")))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(DraftcacheError, match=message):
        resolve_model("some/model@v9")
