"""Finds a model, on the hub or on disk, and reads its files without loading it."""

import errno
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..core.errors import DraftcacheError
from ..core.http import explaining_proxy, http_status, hub_limit, hub_refusal
from ..core.notes import recall, remember
from ..core.store import expanded

ADAPTER_CONFIG = "adapter_config.json"
# In the order that transformers looks for them.
WHOLE_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# A verifier has the first of these. A repository with only a tokenizer has one of the others.
_TELLTALES = ("config.json", "tokenizer_config.json", "tokenizer.json", ADAPTER_CONFIG)
_WHAT_TO_GIVE = "Give --model a hub id such as Qwen/Qwen3-8B, or a folder from save_pretrained."

Answer = TypeVar("Answer")


class ModelNotFound(DraftcacheError):
    """There is no model by that name. A caller may know a better remedy."""


class ModelFiles(NamedTuple):
    name: str
    """A hub id, or an absolute folder."""
    revision: str | None = None
    """The commit of a hub id."""

    def find(self, filename: str) -> Path | None:
        """Where the file is, after a download if need be. None if the model has no such file."""
        if not self.is_folder:
            return _download(self.name, self.revision, filename)
        if not Path(self.name).is_dir():
            raise ModelNotFound(
                f"The model folder {self.name} does not exist.",
                "If it has moved, give it with --model.",
            )
        path = Path(self.name, filename)
        return path if path.exists() else None

    def at_hand(self, filename: str) -> bool:
        """Whether the file is on this machine already."""
        if self.is_folder:
            return self.find(filename) is not None
        from huggingface_hub import try_to_load_from_cache

        return isinstance(try_to_load_from_cache(self.name, filename, revision=self.revision), str)

    def has(self, filename: str) -> bool:
        return self.at_hand(filename) or self._etag(filename) is not None

    def stated_sha256(self, filename: str) -> str | None:
        """The hub's own checksum, which it keeps of every large file."""
        etag = self._etag(filename)
        return etag if etag and re.fullmatch("[0-9a-f]{64}", etag) else None

    def json(self, filename: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        path = self.find(filename)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise DraftcacheError(
                f"{path} is not a JSON object: {error}.", "Mend the file, or fetch the model again."
            ) from error

    def config(self) -> dict[str, Any]:
        return decoder_config(self.base().json("config.json"))

    def base(self) -> "ModelFiles":
        """The model that has the config and the weights: this one, unless it is an adapter."""
        if not (adapter := self.json(ADAPTER_CONFIG)):
            return self
        name = adapter.get("base_model_name_or_path")
        revision = adapter.get("revision") if name and not expanded(name).is_dir() else None
        try:
            return resolve_model(f"{name}@{revision}" if revision else str(name))
        except ModelNotFound as error:
            raise DraftcacheError(
                f"{self.name} is an adapter, and its base can't be found. {error.cause}",
                f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}.",
            ) from error

    @property
    def is_folder(self) -> bool:
        return self.revision is None and (Path(self.name).is_absolute() or Path(self.name).is_dir())

    def _etag(self, filename: str) -> str | None:
        if self.is_folder:
            return None
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        def ask() -> str:
            url = hf_hub_url(self.name, filename, revision=self.revision)
            return get_hf_file_metadata(url, retry_on_errors=True).etag or ""

        key = ["etag", str(self.revision), filename]
        etag = recall(self.name, key, str)
        if etag is None and (etag := _from_hub(self.name, self.revision, filename, ask)):
            remember(self.name, key, etag)
        return etag


def resolve_model(model: str | os.PathLike[str]) -> ModelFiles:
    """A folder, or a hub id at its newest commit. `id@revision` picks another."""
    given = os.fspath(model)
    folder = expanded(given)
    if given and folder.is_dir() and any((folder / name).exists() for name in _TELLTALES):
        return ModelFiles(str(folder.resolve()))
    if given and folder.exists():
        raise ModelNotFound(
            f"{given} is not a model's folder: it holds none of {', '.join(_TELLTALES)}.",
            _WHAT_TO_GIVE,
        )
    if given.startswith(("/", ".", "~")):
        raise ModelNotFound(f"The model folder {given} does not exist.", _WHAT_TO_GIVE)
    name, _, revision = given.partition("@")
    for filename in _TELLTALES:
        if path := _download(name, revision or None, filename):
            return ModelFiles(name, path.parent.name)  # The hub's cache has a folder a commit.
    raise ModelNotFound(f"{name} holds none of {', '.join(_TELLTALES)}.", _WHAT_TO_GIVE)


def decoder_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """config.json, flattened: a model that also takes images nests its decoder's settings."""
    nested = config.get("text_config") or {}
    flat = {**config, **{key: value for key, value in nested.items() if value is not None}}
    # The weights are loaded in the dtype of the whole.
    return flat | {"dtype": _dtype(config) or _dtype(nested)}


def context_length(config: Mapping[str, Any]) -> int | None:
    length: int | None = config.get("max_position_embeddings") or config.get("n_positions")
    return length


def _dtype(config: Mapping[str, Any]) -> Any:
    return config.get("dtype") or config.get("torch_dtype")


def _download(name: str, revision: str | None, filename: str) -> Path | None:
    from huggingface_hub import hf_hub_download

    def download() -> Path:
        return Path(hf_hub_download(name, filename, revision=revision))

    return _from_hub(name, revision, filename, download)


def _from_hub(
    name: str, revision: str | None, filename: str, request: Callable[[], Answer]
) -> Answer | None:
    """None if the model has no such file."""
    from huggingface_hub import errors

    try:
        with explaining_proxy():
            return request()
    except DraftcacheError:
        raise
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
        raise ModelNotFound(
            f"There is no model {name!r}, on the hub or on disk.",
            f"{_WHAT_TO_GIVE} For a private model, run `hf auth login` first.",
        ) from error
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The client's HTTP library differs between its versions.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise DraftcacheError(
                f"Could not store {filename} of {name}: {error}.",
                "Set HF_HOME to a folder with room to write.",
            ) from error
        _check_absent(name, revision, filename, error)
        return None


def _check_absent(name: str, revision: str | None, filename: str, error: Exception) -> None:
    """The hub gave no verdict on a file that isn't cached. Raise unless it can pass for absent."""
    from huggingface_hub import constants, try_to_load_from_cache

    refusal = hub_refusal(name, error) or hub_limit(name, error)
    cached = (try_to_load_from_cache(name, each, revision=revision) for each in _TELLTALES)
    if not any(isinstance(path, str) for path in cached):
        raise refusal or ModelNotFound(
            f"{name} is neither a folder nor in the local cache, and the hub did not serve it.",
            "Check the name, the network and HF_HUB_OFFLINE, or give --model a folder.",
        ) from error
    status, absent = http_status(error), ["absent", str(revision), filename]
    if status == 404:  # From a mirror, which leaves out the header that the client looks for.
        remember(name, absent, True)
        return
    known_absent = try_to_load_from_cache(name, filename, revision=revision) is not None
    if known_absent or recall(name, absent, bool) or constants.HF_HUB_OFFLINE:
        return
    answer = f"answered HTTP {status} for" if status else "could not be asked for"
    raise refusal or DraftcacheError(
        f"The hub {answer} {filename} of {name}, which is not cached.",
        "Check the network, and run the command again. If the cache holds all the model's files, "
        "set HF_HUB_OFFLINE=1, or give --model its folder.",
    ) from error
