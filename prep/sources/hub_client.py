"""Talks to the hub through huggingface_hub, and keeps its answers for work offline."""

import errno
import hashlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from ...core.console import note, warn
from ...core.errors import DamageError, DraftcacheError
from ...core.http import http_status, is_proxy_fault, proxy_error, response_of
from ...core.notes import recall, remember
from .read_file import row_count

Answer = TypeVar("Answer")

_PAUSES = (1, 2, 4, 8)
_LONGEST_PAUSE = 300
_TIMEOUT = 30
_USUAL_FOOTER_BYTES = 2**16


class Unreachable(DraftcacheError):
    """No answer from the hub, as against a refusal."""


class Listing(msgspec.Struct, frozen=True):
    dataset: str
    commit: str
    sizes: dict[str, int]
    configs: list[dict[str, Any]]
    """From the data set's card."""


def list_dataset(dataset: str, revision: str) -> Listing:
    known = recall(dataset, ["listing", revision], Listing)
    if known and known.commit == revision:
        return known
    try:
        listing = _ask(dataset, lambda: _list(dataset, revision))
    except Unreachable:
        if not known:
            raise
        warn(f"The hub is out of reach, so {dataset} is read as it was at {known.commit}.")
        return known
    for name in (revision, listing.commit):
        remember(dataset, ["listing", name], listing)
    return listing


def download(listing: Listing, file: str) -> Path:
    def fetch() -> str:
        fetch_blob(listing.dataset, listing.commit, file)
        return hub.hf_hub_download(
            listing.dataset, file, repo_type="dataset", revision=listing.commit
        )

    return _cached(listing, file) or Path(_ask(listing.dataset, fetch))


def rows_in_footer(listing: Listing, file: str) -> int:
    key = ["rows", listing.commit, file]
    rows = recall(listing.dataset, key, int)
    if rows is None:
        path = _cached(listing, file)
        rows = row_count(path, str(path)) if path else _rows_in_remote_footer(listing, file)
        remember(listing.dataset, key, rows)
    return rows


def _list(dataset: str, revision: str) -> Listing:
    api = hub.HfApi()
    info = api.dataset_info(dataset, revision=revision, timeout=_TIMEOUT)
    commit = str(info.sha)
    tree = api.list_repo_tree(dataset, repo_type="dataset", revision=commit, recursive=True)
    sizes = {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}
    configs = info.card_data.get("configs") if info.card_data else None
    return Listing(dataset, commit, sizes, [c for c in configs or () if isinstance(c, dict)])


def _cached(listing: Listing, file: str) -> Path | None:
    path = hub.try_to_load_from_cache(
        listing.dataset, file, revision=listing.commit, repo_type="dataset"
    )
    return Path(path) if isinstance(path, str) else None


def _rows_in_remote_footer(listing: Listing, file: str) -> int:
    tail = _tail(listing, file, _USUAL_FOOTER_BYTES)
    footer_bytes = int.from_bytes(tail[-8:-4], "little") + 8
    if tail.endswith(b"PAR1") and footer_bytes > len(tail):
        tail = _tail(listing, file, footer_bytes)
    try:
        return int(pq.read_metadata(pa.BufferReader(tail)).num_rows)
    except (pa.ArrowException, OSError) as error:
        raise DamageError(
            f"{listing.dataset}/{file} is not a whole parquet file.", "Try another --revision."
        ) from error


def _tail(listing: Listing, file: str, size: int) -> bytes:
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
    )

    url = hub.hf_hub_url(listing.dataset, file, repo_type="dataset", revision=listing.commit)
    end = listing.sizes[file]
    headers = build_hf_headers() | {"Range": f"bytes={max(end - size, 0)}-{end - 1}"}

    def fetch() -> bytes:
        response = hub.get_session().get(url, headers=headers, timeout=_TIMEOUT)
        hf_raise_for_status(response)
        return response.content

    return _ask(listing.dataset, fetch)


def _ask(dataset: str, request: Callable[[], Answer]) -> Answer:
    """Try again while the hub is busy or failing, and put any other failure into words."""
    pauses = iter(_PAUSES)
    while True:
        try:
            return request()
        except DraftcacheError:
            raise
        except Exception as error:  # The client's HTTP library differs between its versions.
            status = http_status(error)
            if not (status == 429 or status >= 500) or (pause := next(pauses, None)) is None:
                raise _explained(dataset, error) from error
            asked = response_of(error).headers.get("Retry-After", "")
            pause = min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause
        note(f"The hub answered {status}. Trying again in {pause} s.")
        time.sleep(pause)


def _explained(dataset: str, error: Exception) -> DraftcacheError:
    from huggingface_hub import errors

    status = http_status(error)
    log_in = "run `hf auth login`, or set HF_TOKEN"
    if is_proxy_fault(error):
        return proxy_error(error, Unreachable)
    if isinstance(error, errors.GatedRepoError):
        return DraftcacheError(
            f"{dataset} is gated, and you have no access to it yet.",
            f"Accept its terms at https://huggingface.co/datasets/{dataset}, then {log_in}.",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return DraftcacheError(
            f"{dataset} has no such revision.", "Give --revision a branch, a tag or a commit."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return DraftcacheError(
            f"{dataset} does not exist, on disk or on the hub.",
            f"Check the spelling. If it is a private data set, {log_in}.",
        )
    if status in (401, 403):
        return DraftcacheError(
            f"The hub refused access to {dataset} (HTTP {status}).",
            f"Make a token that may read it, gated data sets included, then {log_in}.",
        )
    if status == 429:
        return Unreachable(
            f"The hub is limiting your requests for {dataset} (HTTP 429).",
            f"Wait a few minutes and run the command again. For a higher limit, {log_in}.",
        )
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return DraftcacheError(
            f"Could not store {dataset}: {error}.", "Set HF_HOME to a folder with room to write."
        )
    why = f"HTTP {status}" if status else re.split(r"\.\s|\.$|\n", str(error))[0]
    return Unreachable(
        f"Could not reach the hub for {dataset}, which is not on disk or fully cached: {why}.",
        "Check the name, the network, HF_ENDPOINT and HF_HUB_OFFLINE, and run the command again: "
        "downloads resume. Or give the path of a local copy.",
    )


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
