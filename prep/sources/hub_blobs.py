"""Downloads that a later run can resume. huggingface_hub's own start again from the first byte."""

import hashlib
import re
from pathlib import Path

import huggingface_hub as hub
from filelock import FileLock

from ...core.errors import DamageError


def fetch_blob(dataset: str, commit: str, file: str) -> None:
    """Put a large file where `hf_hub_download` will find it. Any other is left to that."""
    from huggingface_hub.file_download import http_get, repo_folder_name
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hub.hf_hub_url(dataset, file, repo_type="dataset", revision=commit)
    about = hub.get_hf_file_metadata(url)
    sha256, size = about.etag or "", about.size or 0
    # Small files go by git's hash, and the very largest are not served over plain HTTP.
    if not re.fullmatch("[0-9a-f]{64}", sha256) or size > hub.constants.MAX_HTTP_DOWNLOAD_SIZE:
        return
    folder = repo_folder_name(repo_id=dataset, repo_type="dataset")
    blob = Path(hub.constants.HF_HUB_CACHE, folder, "blobs", sha256)
    partial = blob.with_suffix(".draftcache.incomplete")
    lock = Path(hub.constants.HF_HUB_CACHE, ".locks", folder, f"{sha256}.lock")
    for path in (blob, lock):
        path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        if blob.exists():
            return
        with partial.open("ab") as sink:
            if (held := sink.tell()) < size:
                http_get(
                    url,
                    sink,
                    resume_size=held,
                    headers=build_hf_headers(),
                    expected_size=size,
                    displayed_filename=file,
                )
        _check(partial, sha256, f"{dataset}/{file}")
        partial.replace(blob)


def _check(path: Path, sha256: str, name: str) -> None:
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != sha256:
        path.unlink()
        raise DamageError(
            f"The download of {name} does not match the hub's checksum.",
            "Run the command again, to fetch it afresh.",
        )
