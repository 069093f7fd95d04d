"""speculators' layout: a saved `datasets` folder, with a safetensors file for each row."""

import itertools
import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor

from ...verifier.weights import VerifierWeights
from ..reader import Sample
from .base import CacheFormat, torch_file

_TABLE = "data-00000-of-00001.arrow"
_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int64()), "loss_mask": pa.list_(pa.int64()), "seq_len": pa.int64()}
)
_ROWS_PER_BATCH = 256
_NOTABLE_ERROR = 0.02

# Families whose checkpoints store the final norm's factor less one.
_OFFSET_NORMS_IN_DFLASH = {
    "gemma",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "recurrent_gemma",
    "qwen3_5",
    "qwen3_5_text",
}
_OFFSET_NORMS_UNHANDLED = ("qwen3_5_moe", "qwen3_next", "minimax_m3")


class Speculators(CacheFormat):
    FILES = (
        "hidden_states/hs_[0-9]*.safetensors",
        "token_freq.pt",
        "d2t-[0-9]*.npy",
        "t2d-[0-9]*.npy",
        _TABLE,
        "dataset_info.json",
        "state.json",
    )
    ID_OFFSET = 0

    def sample_name(self, index: int) -> str:
        return f"hidden_states/hs_{index}.safetensors"

    def encode(self, sample: Sample) -> bytes:
        last = before_norm(sample.final, self.weights)
        states = torch.cat([self.taps(sample), last[:, None]], dim=1)
        return safetensors.torch.save(
            {"token_ids": sample.input_ids.contiguous(), "hidden_states": states}
        )

    def finish(self) -> None:
        counts = self.count_tokens(supervised_only=True)
        seen = {token: count for token, count in enumerate(counts.tolist()) if count}
        self.store.write("token_freq.pt", torch_file(seen))
        for name, table in self.vocabulary_maps(counts).items():
            with self.store.writing(f"{name}-{self.draft_vocab}.npy") as file:
                np.save(file, table.numpy())
        self._write_dataset()

    def settings(self) -> list[str]:
        return [
            f"--data-path {self.store}",
            f"--verifier-name-or-path {self.cache.manifest.verifier.model}",
            f"--target-layer-ids {' '.join(map(str, self.layer_ids))}",
            f"--draft-vocab-size {self.draft_vocab}",
            "--on-missing raise",
        ]

    def caveats(self) -> Iterator[str]:
        yield from super().caveats()
        family = self.cache.manifest.verifier.model_type
        if family in _OFFSET_NORMS_IN_DFLASH or family.startswith(_OFFSET_NORMS_UNHANDLED):
            drafters = "EAGLE-3" if family in _OFFSET_NORMS_IN_DFLASH else "EAGLE-3 and DFlash"
            yield (
                f"The final norm of {family} multiplies by 1 + w, but for {drafters} "
                "speculators 0.9 multiplies by w, and so trains on wrong targets."
            )
        if self.weights.norm_bias is not None:
            yield "The verifier's final norm has a bias, which speculators leaves out."
        final = self.cache[0].final
        error = self.weights.normalize(before_norm(final, self.weights)).float() - final.float()
        if (share := float(error.norm() / final.float().norm())) > _NOTABLE_ERROR:
            yield (
                f"Once normed, the first sample's last state is {share:.0%} off the cached one, "
                "since undoing the norm magnifies rounding. A finer codec would lessen that."
            )

    def _write_dataset(self) -> None:
        """What `Dataset.save_to_disk` writes, but streamed, and whole or not at all."""
        rows = map(self._row, range(len(self.cache)))
        with self.store.writing(_TABLE) as file, pa.ipc.new_stream(file, _SCHEMA) as table:
            while batch := list(itertools.islice(rows, _ROWS_PER_BATCH)):
                table.write_batch(pa.RecordBatch.from_pylist(batch, _SCHEMA))
        state: dict[str, object] = {
            "_data_files": [{"filename": _TABLE}],
            "_fingerprint": self.cache.fingerprint[:16],
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": "torch",  # The loader takes it that rows hold tensors.
            "_output_all_columns": False,
            "_split": None,
        }
        self.store.write("dataset_info.json", b"{}\n")
        self.store.write("state.json", json.dumps(state, indent=2).encode())

    def _row(self, index: int) -> dict[str, object]:
        input_ids, loss_mask = self.cache.tokens(index)
        return {
            "input_ids": input_ids.numpy(),
            "loss_mask": loss_mask.long().numpy(),
            "seq_len": len(input_ids),
        }


def before_norm(final: Tensor, weights: VerifierWeights) -> Tensor:
    """A state that the verifier's final norm turns into `final`, though not of the true size."""
    scaled = final.float() if weights.norm_bias is None else final.float() - weights.norm_bias
    factor = weights.norm_weight.float()
    unit = torch.where(factor == 0, 0, scaled / factor)
    # A norm gives s·u back as u when s² = eps / (1 - mean(u²)). Beyond s = 1, eps is negligible.
    shortfall = 1 - unit.square().mean(-1, keepdim=True)
    size = torch.where(shortfall > weights.norm_eps, weights.norm_eps / shortfall, 1).sqrt()
    return (unit * size).to(final.dtype)
