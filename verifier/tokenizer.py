"""Loads a verifier's tokenizer, and carries it from stage to stage as plain files."""

import copy
import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ..core.errors import DraftcacheError
from ..core.records import fingerprint
from .files import ModelFiles

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


Tokenizer: TypeAlias = "PreTrainedTokenizerBase"


def load_tokenizer(model: ModelFiles, *, trust_remote_code: bool = False) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # Each kind of tokenizer fails in its own way.
        remedy = "Check that the model holds its tokenizer's files, and that they are whole."
        if "trust_remote_code" in str(error):
            remedy = "It needs code from the model's authors: add --trust-remote-code to run it."
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise DraftcacheError(
            f"Could not load the tokenizer of {model.name}: {reason}.", remedy
        ) from error
    # Given a config alone, transformers makes up a tokenizer with nothing but special tokens.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise DraftcacheError(
            f"{model.name} holds no tokenizer.", "Save the model's tokenizer into the same folder."
        )
    return tokenizer


def tokenizer_from_files(
    files: Mapping[str, bytes], *, trust_remote_code: bool = False
) -> Tokenizer:
    with tempfile.TemporaryDirectory(prefix="draftcache-tokenizer-") as folder:
        for name, data in files.items():
            Path(folder, Path(name).name).write_bytes(data)
        return load_tokenizer(ModelFiles(folder), trust_remote_code=trust_remote_code)


def tokenizer_to_files(tokenizer: Tokenizer, chat_template: str | None) -> dict[str, bytes]:
    """What `save_pretrained` writes, with this chat template in place of the tokenizer's own."""
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = chat_template
    with tempfile.TemporaryDirectory(prefix="draftcache-tokenizer-") as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}


def tokenizer_fingerprint(tokenizer: Tokenizer) -> str:
    """Changes with the ids that a text gets, and not with where the files lie."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        rules = hashlib.sha256(backend.to_str().encode()).hexdigest()
    else:
        rules = fingerprint(tokenizer.get_vocab())
    return fingerprint([rules, tokenizer.special_tokens_map])
