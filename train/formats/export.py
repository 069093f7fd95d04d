"""`export` for a run: writes its drafter as a server's checkpoint."""

import json
import shlex
from typing import Literal

import msgspec
import safetensors.torch

from ...core.errors import DraftcacheError, UsageError
from ...core.manifest import MANIFEST, claim
from ...core.records import Checksums, damage_in, fingerprint
from ...core.store import Location, Store
from ..drafters import drafter_class
from ..run.folder import Run
from ..run.manifest import CARD, CHECKSUMS, CONFIG, WEIGHTS, RunExportManifest, RunManifest
from . import FORMATS
from .base import Format, Trained

RunFormat = Literal["hf", "speculators"]

_FILES_THAT_SERVERS_LOAD = ("*.safetensors", "*.safetensors.index.json", "*.bin", "*.pt")


class RunExport(msgspec.Struct, frozen=True, kw_only=True):
    out: str
    format: str
    drafter: str
    step: int
    commands: dict[str, str]
    """How to start each server that reads this format."""
    caveats: list[str]
    """What a server would ignore or change without saying so."""


def export_run(
    run: Location, out: Location, format: RunFormat, *, overwrite: bool = False
) -> RunExport:
    """Write a run's newest checkpoint for vLLM and SGLang (`hf`), or as speculators has it."""
    if format not in (names := sorted({each.NAME for each in FORMATS})):
        raise UsageError(
            f"A run can't be exported as {format!r}.", f"Use --format {' or '.join(names)}."
        )
    opened, store = Run(Store(run)), Store(out)
    saved, step = opened.drafter()
    trained = Trained(
        drafter_class(saved.drafter).restored(saved.config, saved.tensors),
        opened.manifest.verifier,
        json.loads(opened.verifier_files()[CONFIG]).get("architectures") or [],
        opened.manifest.own_ends,
    )
    chosen = _format_for(saved.drafter, format, trained)
    config = chosen.write_config(trained)
    manifest = RunExportManifest(
        layout=format,
        source=str(opened.store),
        drafter=saved.drafter,
        step=step,
        weights=saved.fingerprint(),
        config=fingerprint(config),
    )
    _check_holds_no_other_model(store)
    claim(store, manifest, overwrite=overwrite)
    if not store.exists(CARD):  # People edit the card, so it has no checksum.
        store.write(CARD, model_card(chosen, trained, opened.manifest, step).encode())
    if damage_in(store, CHECKSUMS):
        weights = safetensors.torch.save(chosen.write_tensors(trained), metadata={"format": "pt"})
        # The config comes second: a server that finds it finds whole weights too.
        files = {WEIGHTS: weights, CONFIG: json.dumps(config, indent=2).encode() + b"\n"}
        Checksums.commit(store, CHECKSUMS, files)
    folder = str(store.folder.absolute() if store.folder else store)
    return RunExport(
        out=str(store),
        format=format,
        drafter=saved.drafter,
        step=step,
        commands=serve_commands(chosen, trained, folder),
        caveats=list(chosen.caveats(trained)),
    )


def _format_for(drafter: str, name: str, trained: Trained) -> Format:
    formats = {each.NAME: each for each in FORMATS if drafter == each.DRAFTER}
    refusal = formats[name].refusal(trained) if name in formats else "it has no place for one"
    if refusal is None:
        return formats[name]
    others = [other for other, each in formats.items() if each.refusal(trained) is None]
    raise DraftcacheError(
        f"The {name} format can't hold this {drafter} drafter: {refusal}.",
        f"Use --format {others[0]}."
        if others
        else "No format can. `draftcache eval` still runs it; to serve one, train another.",
    )


def _check_holds_no_other_model(store: Store) -> None:
    """Not even --overwrite may mix the drafter into one, or replace one."""
    found = store.glob(*_FILES_THAT_SERVERS_LOAD)
    others = [name for name in found if not (name == WEIGHTS and store.exists(MANIFEST))]
    if others:
        raise DraftcacheError(
            f"{store} holds {others[0]}, which belongs to another model.",
            "Give --out a folder of its own.",
        )


def serve_commands(format: Format, trained: Trained, folder: str) -> dict[str, str]:
    """A shell command for each server that reads this format."""
    verifier = trained.verifier
    pinned = [f"--revision={verifier.revision}"] if verifier.revision else []
    speculation = {
        "method": format.DRAFTER,
        "model": folder,
        "num_speculative_tokens": trained.drafter.depth,
    }
    vllm = ["vllm", "serve", verifier.model, *pinned]
    commands = {"vLLM": [*vllm, "--speculative-config", json.dumps(speculation)]}
    if flags := format.sglang_flags(trained):
        sglang = ["python", "-m", "sglang.launch_server", f"--model-path={verifier.model}", *pinned]
        commands["SGLang"] = [*sglang, f"--speculative-draft-model-path={folder}", *flags]
    return {server: shlex.join(words) for server, words in commands.items()}


def model_card(format: Format, trained: Trained, run: RunManifest, step: int) -> str:
    config, verifier, recipe = trained.drafter.config, trained.verifier, run.recipe
    trained_weights = trained.drafter.trained_weights().values()
    facts = {
        "Verifier": verifier.model + (f" at {verifier.revision}" if verifier.revision else ""),
        "Format": format.NAME,
        "Taps (the residual stream after this many blocks)": ", ".join(map(str, config.taps)),
        "Layers": config.num_hidden_layers,
        "Weights, without the embedding and head": f"{sum(w.numel() for w in trained_weights):,}",
        "Draft vocabulary": f"{config.draft_vocab_size:,} of {config.vocab_size:,} tokens",
        "Tokens drafted in a round": trained.drafter.depth,
        "Training": f"{step:,} steps, {recipe.loss} loss, {recipe.optimizer}"
        + (", from an earlier drafter" if run.init else ""),
    }
    if run.template.arguments:
        facts["Chat template arguments"] = f"`{json.dumps(run.template.arguments)}`"
    commands = serve_commands(format, trained, "THIS_FOLDER")
    measure = ["draftcache", "eval", "THIS_FOLDER", "--prompts", "PROMPTS.jsonl"]
    for name, value in run.template.arguments.items():
        measure += ["--template-arg", f"{name}={json.dumps(value)}"]
    caveats = [f"- {caveat}" for caveat in format.caveats(trained)]
    sections = [
        _front_matter(format, trained),
        f"# {format.DRAFTER} drafter for {verifier.model.rpartition('/')[2]}",
        "A drafter for speculative decoding, trained with draftcache. It works only beside its "
        "verifier, which checks each token that it drafts.",
        "\n".join(
            ["| | |", "|---|---|", *(f"| {name} | {fact} |" for name, fact in facts.items())]
        ),
        *(f"## Serve with {server}\n\n```sh\n{line}\n```" for server, line in commands.items()),
        *(["## Caveats", "\n".join(caveats)] if caveats else []),
        f"## Measure\n\n```sh\n{shlex.join(measure)}\n```",
    ]
    return "\n\n".join(sections) + "\n"


def _front_matter(format: Format, trained: Trained) -> str:
    verifier = trained.verifier
    on_hub = [f"base_model: {verifier.model}"] if verifier.revision else []
    tags = f"tags: [speculative-decoding, {format.DRAFTER}, draftcache]"
    return "\n".join(["---", *on_hub, tags, "---"])
