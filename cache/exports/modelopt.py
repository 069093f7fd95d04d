"""ModelOpt's layout: a `torch.save` file for each sample."""

from ..reader import Sample
from ..vocabulary import commonest
from .base import CacheFormat, compact_copy, offsets, torch_file

# Not d2t.pt, as ModelOpt calls it: its trainer takes every .pt file in the folder for a sample.
_VOCABULARY = "d2t.pth"


class ModelOpt(CacheFormat):
    FILES = ("sample_[0-9]*.pt", _VOCABULARY)
    ID_OFFSET = -1

    def sample_name(self, index: int) -> str:
        return f"sample_{index:08}.pt"

    def encode(self, sample: Sample) -> bytes:
        return torch_file(
            {
                "conversation_id": sample.id,
                "input_ids": compact_copy(sample.input_ids),
                "loss_mask": sample.loss_mask.long(),
                "aux_hidden_states": self.taps(sample).flatten(1),
                "hidden_states": compact_copy(sample.final),
                "hidden_states_prenorm": False,
            }
        )

    def finish(self) -> None:
        # As in ModelOpt's own map, prompts count too, and tokens stay in order of frequency.
        kept = commonest(self.count_tokens(supervised_only=False), self.draft_vocab)
        self.store.write(_VOCABULARY, torch_file(offsets(kept)))

    def settings(self) -> list[str]:
        eagle = "eagle.eagle_architecture_config"
        return [
            f"data.offline_data_path: {self.store}",
            f"model.model_name_or_path: {self.cache.manifest.verifier.model}",
            "training.answer_only_loss: true  # or it ignores the loss masks",
            f"dflash.dflash_architecture_config.target_layer_ids: {self.layer_ids}  # DFlash",
            f"{eagle}.eagle_aux_hidden_state_layer_ids: {self.layer_ids}  # EAGLE-3",
            f"{eagle}.draft_vocab_size: {self.draft_vocab}  # EAGLE-3",
            f"data.draft_vocab_cache: {self.store.describe(_VOCABULARY)}  # EAGLE-3",
        ]
