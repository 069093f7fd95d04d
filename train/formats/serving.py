"""How to serve an exported drafter: the commands, and the model card that repeats them."""

import json
import shlex

from ..run import RunManifest
from .base import Format, Trained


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
