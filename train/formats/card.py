"""An exported drafter's model card."""

import json
import shlex

from ..run.manifest import RunManifest
from .base import Format, Trained


def model_card(format: Format, trained: Trained, run: RunManifest, step: int) -> str:
    config, verifier, settings = trained.drafter.config, trained.verifier, run.recipe
    trained_weights = trained.drafter.trained_weights().values()
    facts = {
        "Verifier": verifier.model + (f" at {verifier.revision}" if verifier.revision else ""),
        "Format": format.name,
        "Taps (the residual stream after this many blocks)": ", ".join(map(str, config.taps)),
        "Layers": config.num_hidden_layers,
        "Weights, without the embedding and head": f"{sum(w.numel() for w in trained_weights):,}",
        "Draft vocabulary": f"{config.draft_vocab_size:,} of {config.vocab_size:,} tokens",
        "Tokens drafted in a round": trained.drafter.depth,
        "Training": f"{step:,} steps, {settings.loss} loss, {settings.optimizer}"
        + (", from an earlier drafter" if run.init else ""),
    }
    if run.template.arguments:
        facts["Chat template arguments"] = f"`{json.dumps(run.template.arguments)}`"
    commands = format.serve_commands(trained, "THIS_FOLDER")
    measure = ["draftcache", "eval", "THIS_FOLDER", "--prompts", "PROMPTS.jsonl"]
    for name, value in run.template.arguments.items():
        measure += ["--template-arg", f"{name}={json.dumps(value)}"]
    caveats = [f"- {caveat}" for caveat in format.caveats(trained)]
    sections = [
        _front_matter(format, trained),
        f"# {format.drafter} drafter for {verifier.model.rpartition('/')[2]}",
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
    tags = f"tags: [speculative-decoding, {format.drafter}, draftcache]"
    return "\n".join(["---", *on_hub, tags, "---"])
