"""All that an extraction will be, worked out without loading the verifier's weights."""

import json
from pathlib import Path

from ...core.devices import compute_dtype, name_of, pick_device
from ...core.errors import DraftcacheError
from ...core.store import Store
from ...prep.hub_models import model_json, resolve_model
from ...prep.prepared import Prepared
from ...prep.tokenizer import load_tokenizer, tokenizer_from_files
from ..engines import EngineSettings
from ..manifest import CacheManifest
from ..options import ExtractOptions
from ..sizes import ITEM_BYTES, bytes_by_codec
from ..taps import checked_taps, default_taps
from ..verifier import describe_verifier
from .plan import Plan
from .summary import CacheSummary

# Only these go into the manifest. The others tune speed and memory, or are secrets.
_ENGINE_ARGS_THAT_CHANGE_STATES = ("dtype", "kv_cache_dtype", "quantization")


class Request:
    def __init__(self, prepared: Prepared, options: ExtractOptions) -> None:
        tokenizer = prepared.tokenizer_files()
        model, revision = _find_model(prepared, tokenizer, options)
        verifier, configs = describe_verifier(model, revision, options.trust_remote_code)
        if options.layers is None:
            layers = default_taps(options.drafter, verifier.num_layers)
        else:
            layers = checked_taps(options.layers, verifier.num_layers)
        self.verifier_files = tokenizer | configs
        self.plan = Plan(prepared, options.shard_tokens, verifier.rope_limit)
        if self.plan.highest_token >= verifier.vocab_size:
            raise DraftcacheError(
                f"{prepared.store} holds token {self.plan.highest_token:,}, "
                f"and {model} has only {verifier.vocab_size:,} tokens.",
                "Prepare the data with this model's own tokenizer.",
            )
        arithmetic = {key: options.engine_args.get(key) for key in _ENGINE_ARGS_THAT_CHANGE_STATES}
        arithmetic["compute_dtype"] = options.compute_dtype
        self.manifest = CacheManifest(
            verifier=verifier,
            prepared=prepared.fingerprint,
            template=prepared.manifest.template,
            layers=layers,
            dtype=options.dtype,
            codec=options.codec,
            engine=options.engine,
            arithmetic={key: value for key, value in arithmetic.items() if value is not None},
            shard_tokens=options.shard_tokens,
            shards=self.plan.shards,
            plan=self.plan.fingerprint,
        ).signed()
        self.engine_settings = EngineSettings(
            device=options.device,
            stored_dtype=options.dtype,
            compute_dtype=options.compute_dtype,
            batch_tokens=options.batch_tokens,
            engine_args=options.engine_args,
            trust_remote_code=options.trust_remote_code,
        )

    def sizes(self, shards: list[int] | None = None) -> dict[str, int]:
        """The bytes that these shards will take, or all of them, under each codec."""
        manifest, asked = self.manifest, self.engine_settings.compute_dtype
        likely = compute_dtype(
            pick_device(), manifest.verifier.dtype, stored=manifest.dtype, asked=asked
        )
        volume = self.plan.volume(shards)
        return bytes_by_codec(volume, manifest.state_shape, manifest.dtype, name_of(likely))

    def summary(self, store: Store) -> CacheSummary:
        return CacheSummary.planned(
            store, self.manifest, self.plan.volume(), self.sizes(), self._verifier_bytes()
        )

    def _verifier_bytes(self) -> int:
        verifier, config = self.manifest.verifier, json.loads(self.verifier_files["config.json"])
        places = (config, config.get("text_config") or {})
        tables = 1 if any(each.get("tie_word_embeddings") for each in places) else 2
        weights = tables * verifier.vocab_size * verifier.hidden_size * ITEM_BYTES[verifier.dtype]
        return weights + sum(map(len, self.verifier_files.values()))


def _find_model(
    prepared: Prepared, tokenizer: dict[str, bytes], options: ExtractOptions
) -> tuple[str, str | None]:
    made_for = prepared.manifest.model, prepared.manifest.revision
    model, revision = made_for if options.model is None else resolve_model(options.model)
    may_differ = options.model is not None or Path(model).is_dir()
    if may_differ and _has_other_tokens(tokenizer, model, revision, options.trust_remote_code):
        raise DraftcacheError(
            f"{model} has another tokenizer than the one that {prepared.store} was made with.",
            "Prepare the data for this model, or give the original one with --model.",
        )
    return model, revision


def _has_other_tokens(
    files: dict[str, bytes], model: str, revision: str | None, trust: bool
) -> bool:
    saved = json.loads(files.get("tokenizer.json", b"{}"))
    ours, theirs = (
        each.get("model", {}).get("vocab")
        for each in (saved, model_json(model, revision, "tokenizer.json"))
    )
    if not (ours and theirs) or ours == theirs:
        return False
    # transformers may save the same vocabulary in another form than it found.
    found = load_tokenizer(model, revision, trust_remote_code=trust)
    return found.get_vocab() != tokenizer_from_files(files, trust_remote_code=trust).get_vocab()
