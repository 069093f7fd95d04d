"""Finds a model, on the hub or on disk, and reads its small files without loading it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.console import warn
from ..core.errors import DraftcacheError
from ..core.store import expanded
from .network import explaining_proxy, http_status

# A verifier has the first of these. A repository with only a tokenizer has one of the others.
_TELLTALES = ("config.json", "tokenizer_config.json", "tokenizer.json")
_WHAT_TO_GIVE = "Give --model a hub id such as Qwen/Qwen3-8B, or a folder from save_pretrained."


def resolve_model(model: str | os.PathLike[str]) -> tuple[str, str | None]:
    """A folder's absolute path and None, or a hub id and its commit. `id@revision` picks one."""
    given = os.fspath(model)
    folder = expanded(given)
    if given and folder.is_dir() and any((folder / name).exists() for name in _TELLTALES):
        return str(folder.resolve()), None
    if given and folder.exists():
        raise DraftcacheError(
            f"{given} is not a model's folder: it holds none of {', '.join(_TELLTALES)}.",
            _WHAT_TO_GIVE,
        )
    if given.startswith(("/", ".", "~")):
        raise DraftcacheError(f"The model folder {given} does not exist.", _WHAT_TO_GIVE)
    name, _, revision = given.partition("@")
    for filename in _TELLTALES:
        if path := _download(name, revision or None, filename):
            return name, path.parent.name  # The hub's cache keeps each commit in a folder.
    raise DraftcacheError(f"{name} holds none of {', '.join(_TELLTALES)}.", _WHAT_TO_GIVE)


def model_json(name: str, revision: str | None, filename: str) -> dict[str, Any]:
    """One JSON file of a resolved model. Empty if the model has no such file."""
    path = Path(name, filename) if Path(name).is_dir() else _download(name, revision, filename)
    if path is None or not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DraftcacheError(
            f"{path} is not a JSON object: {error}.", "Mend the file, or fetch the model again."
        ) from error


def decoder_config(name: str, revision: str | None) -> dict[str, Any]:
    """config.json, flattened: a model that also takes images nests its decoder's settings."""
    config = model_json(name, revision, "config.json")
    nested = config.get("text_config") or {}
    flat = config | {key: value for key, value in nested.items() if value is not None}
    # The weights are loaded in the dtype of the whole.
    return flat | {"dtype": _dtype(config) or _dtype(nested)}


def context_length(config: Mapping[str, Any]) -> int | None:
    length: int | None = config.get("max_position_embeddings") or config.get("n_positions")
    return length


def _dtype(config: Mapping[str, Any]) -> Any:
    return config.get("dtype") or config.get("torch_dtype")


def _download(name: str, revision: str | None, filename: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        with explaining_proxy():
            return Path(hf_hub_download(name, filename, revision=revision))
    except errors.GatedRepoError as error:
        raise DraftcacheError(
            f"{name} is a gated model, and you have no access to it yet.",
            f"Accept its terms at https://huggingface.co/{name}, then run `hf auth login`.",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise DraftcacheError(
            f"{name} has no revision {revision}.", "Give a branch, tag or commit after the @."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise DraftcacheError(
            f"There is no model {name!r}, on the hub or on disk.",
            f"{_WHAT_TO_GIVE} For a private model, run `hf auth login` first.",
        ) from error
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        _check_absent(name, revision, filename, error)
        return None


def _check_absent(name: str, revision: str | None, filename: str, error: Exception) -> None:
    """The hub gave no verdict on a file that isn't cached. Raise unless it can pass for absent."""
    from huggingface_hub import constants, try_to_load_from_cache

    cached = (try_to_load_from_cache(name, each, revision=revision) for each in _TELLTALES)
    if not any(isinstance(path, str) for path in cached):
        raise DraftcacheError(
            f"{name} is neither a folder nor in the local cache, and the hub did not serve it.",
            "Check the name, the network and HF_HUB_OFFLINE, or give --model a folder.",
        ) from error
    known_absent = try_to_load_from_cache(name, filename, revision=revision) is not None
    if known_absent or constants.HF_HUB_OFFLINE:
        return
    status = http_status(error)
    if status == 429 or status >= 500:
        raise DraftcacheError(
            f"The hub answered HTTP {status} for {filename} of {name}, which is not cached.",
            "Run the command again later. If the model has no such file, set HF_HUB_OFFLINE=1.",
        ) from error
    warn(f"The hub is out of reach and {filename} is not cached, so {name} is taken to have none.")
