"""A drafter and its verifier: found and matched first, and loaded afterwards."""

from typing import Any, NamedTuple

import torch

from ...core.devices import compute_dtype
from ...core.errors import UsageError
from ...core.store import Location, Store
from ...prep.templates.spec import TemplateSpec, overridden, template_spec
from ...verifier.describe import describe_verifier
from ...verifier.files import ModelNotFound, resolve_model
from ...verifier.info import VerifierInfo
from ...verifier.loading import load_model
from ...verifier.read_weights import weights_of_model
from ...verifier.tokenizer import Tokenizer, load_tokenizer, tokenizer_from_files
from ..drafters import drafter_class
from ..drafters.base import Drafter
from ..drafters.saved import SavedDrafter
from ..formats.load import named_verifier, open_drafter, open_run, trained_for
from ..options import EvalOptions
from ..run.folder import Run
from .verifier import Verifier


class Pair(NamedTuple):
    saved: SavedDrafter
    run: Run | None
    """None for a server's checkpoint."""
    verifier: VerifierInfo
    tokenizer: Tokenizer
    template: TemplateSpec


def open_pair(location: Location, options: EvalOptions) -> Pair:
    run, trust = open_run(location), options.trust_remote_code
    if options.model:
        verifier = describe_verifier(resolve_model(options.model), trust)[0]
    else:
        verifier = _own_verifier(location, run, trust)
    if run:
        tokenizer = tokenizer_from_files(run.verifier_files(), trust_remote_code=trust)
        template = run.manifest.template
    else:
        tokenizer = load_tokenizer(verifier.files, trust_remote_code=trust)
        template = template_spec(tokenizer, verifier.files)
    template = overridden(template, options.chat_template, options.template_args)
    return Pair(
        open_drafter(location, verifier, options.layers, options.step),
        run,
        verifier,
        tokenizer,
        template,
    )


def load_pair(
    pair: Pair, options: EvalOptions, device: torch.device
) -> tuple[Verifier, Drafter[Any]]:
    saved, trust = pair.saved, options.trust_remote_code
    precision = options.compute_dtype or ("float32" if device.type == "cpu" else None)
    dtype = compute_dtype(device, pair.verifier.dtype, asked=precision)
    model = load_model(pair.verifier.files, device, dtype, trust)
    verifier = Verifier(model, saved.config.taps)
    shared = None if pair.run else weights_of_model(model, pair.verifier, trust)
    drafter = drafter_class(saved.drafter).restored(saved.config, saved.tensors, shared)
    return verifier, drafter.to(verifier.device, dtype).requires_grad_(False)


def _own_verifier(location: Location, run: Run | None, trust_remote_code: bool) -> VerifierInfo:
    """The one that the drafter names. It must still be the one that it was trained for."""
    recorded = run.manifest.verifier if run else trained_for(location)
    name = None if run else named_verifier(location)
    try:
        model = resolve_model(name) if name else recorded.files if recorded else None
        if model is None:
            raise UsageError(
                f"{Store(location)} doesn't name its verifier.", "Give it with --model."
            )
        found = describe_verifier(model, trust_remote_code)[0]
    except ModelNotFound as error:
        raise ModelNotFound(
            error.cause, "If the verifier has moved, give it with --model."
        ) from error
    if recorded:
        remedy = "Give the verifier with --model: the original, or this one to go on regardless."
        recorded.require_same(found, Store(location), remedy)
    return found
