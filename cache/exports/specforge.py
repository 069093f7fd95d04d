"""SpecForge's layout: a `torch.save` file for each sample, in folders of 2,000."""

from collections.abc import Iterator

from ...core.console import Progress
from ..reader import Sample
from .base import CacheFormat, compact_copy, torch_file

_FILES_PER_FOLDER = 2000
_VOCABULARY = "vocab_mapping/vocab_mapping.pt"


class SpecForge(CacheFormat):
    FILES = ("rows_[0-9]*/data_[0-9]*.ckpt", _VOCABULARY)
    ID_OFFSET = -1

    @property
    def _suits_eagle3(self) -> bool:
        return len(self.layers) == 3

    @property
    def states_per_token(self) -> int:
        return len(self.layers) + self._suits_eagle3

    def samples_taken(self) -> list[int]:
        """Its DFlash loader raises on a sample without two supervised tokens in a row."""
        with Progress("Reading masks", len(self.cache), "samples") as progress:
            masks = (self.cache.tokens(i)[1] for i in progress.track(range(len(self.cache))))
            return [i for i, mask in enumerate(masks) if (mask[1:] & mask[:-1]).any()]

    def sample_name(self, index: int) -> str:
        first = index - index % _FILES_PER_FOLDER
        return f"rows_{first}-{first + _FILES_PER_FOLDER}/data_{index}.ckpt"

    def encode(self, sample: Sample) -> bytes:
        taps = self.taps(sample).flatten(1)[None]
        tensors = {
            "input_ids": compact_copy(sample.input_ids),
            "loss_mask": sample.loss_mask.long(),
            "hidden_states": taps,
        }
        if self._suits_eagle3:
            # DFlash and EAGLE-3 have different names for the taps, whose bytes are stored once.
            tensors |= {"aux_hidden_state": taps, "hidden_state": compact_copy(sample.final)[None]}
        return torch_file(tensors)

    def finish(self) -> None:
        maps = self.vocabulary_maps(self.count_tokens(supervised_only=True))
        self.store.write(_VOCABULARY, torch_file(maps))

    def settings(self) -> list[str]:
        settings = [
            f"data.hidden_states_path: {self.store}",
            f"model.target_model_path: {self.cache.manifest.verifier.model}",
            f"dflash_config.target_layer_ids: {self.layer_ids}  # DFlash, in the draft's config",
        ]
        if self._suits_eagle3:
            in_config = "# EAGLE-3, in the draft's config"
            settings += [
                f"eagle_config.eagle_aux_hidden_state_layer_ids: {self.layer_ids}  {in_config}",
                f"draft_vocab_size: {self.draft_vocab}  {in_config}",
                f"model.vocab_mapping_path: {self.store.describe(_VOCABULARY)}  # EAGLE-3",
            ]
        return settings

    def caveats(self) -> Iterator[str]:
        if self._suits_eagle3:
            yield from super().caveats()
        else:
            yield (
                f"With {len(self.layers)} taps this export serves DFlash only. SpecForge's "
                "EAGLE-3 takes exactly three, which --layers can pick."
            )
