"""Loads a drafter together with the verifier that it drafts for."""

from typing import Any

from ..cache.engines.loading import load_verifier
from ..cache.engines.weights import weights_of_model
from ..cache.verifier import VerifierInfo, describe_verifier
from ..core.console import warn
from ..core.devices import compute_dtype, pick_device
from ..core.errors import DraftcacheError, UsageError
from ..core.store import Location
from ..prep.hub_models import resolve_model
from ..prep.templates.spec import overridden, template_spec
from ..prep.tokenizer import load_tokenizer, tokenizer_from_files
from .decoding.verifier import Verifier
from .drafters import drafter_class
from .drafters.base import Drafter
from .formats import named_verifier
from .opening import open_drafter, open_run
from .options import EvalOptions
from .saved import Run


class Pairing:
    """All that is quick to find out comes first, so that a mistake shows before weights load."""

    def __init__(self, location: Location, options: EvalOptions) -> None:
        self._options = options
        self._device = pick_device(options.device)
        self.run = open_run(location)
        trust = options.trust_remote_code
        if self.run:
            self.info = _verifier_of(self.run, options)
            self.tokenizer = tokenizer_from_files(
                self.run.verifier_files(), trust_remote_code=trust
            )
            self.template = self.run.manifest.template
        else:
            name, revision = resolve_model(_verifier_named(location, options))
            self.info = describe_verifier(name, revision, trust)[0]
            self.tokenizer = load_tokenizer(name, revision, trust_remote_code=trust)
            self.template = template_spec(self.tokenizer, name, revision)
        self.template = overridden(self.template, options.chat_template, options.template_args)
        self.saved = open_drafter(location, self.info)

    def load(self) -> tuple[Verifier, Drafter[Any]]:
        device, saved = self._device, self.saved
        precision = self._options.compute_dtype or ("float32" if device.type == "cpu" else None)
        dtype = compute_dtype(device, self.info.dtype, asked=precision)
        trust = self._options.trust_remote_code
        model = load_verifier(self.info, device, dtype, trust)
        verifier = Verifier(model, saved.config.taps)
        shared = None if self.run else weights_of_model(model, self.info, trust)
        drafter = drafter_class(saved.drafter).restored(saved.config, saved.tensors, shared)
        return verifier, drafter.to(verifier.device, dtype).requires_grad_(False)


def _verifier_named(location: Location, options: EvalOptions) -> str:
    if model := named_verifier(location) if options.model is None else options.model:
        return model
    raise UsageError(f"{location} doesn't name its verifier.", "Give it with --model.")


def _verifier_of(run: Run, options: EvalOptions) -> VerifierInfo:
    recorded = run.manifest.verifier
    if options.model:
        name, revision = resolve_model(options.model)
    else:
        name, revision = recorded.model, recorded.revision
    try:
        found = describe_verifier(name, revision, options.trust_remote_code)[0]
    except DraftcacheError as error:
        said = options.model or "--model" in error.remedy
        moved = "" if said else " If the verifier has moved, give it with --model."
        raise DraftcacheError(error.cause, error.remedy + moved) from error
    if found.weights == recorded.weights:
        return found
    if not options.model:
        raise DraftcacheError(
            f"{name} has changed since {run.store} was trained on its states.",
            "Give the verifier with --model: the original, or this one to go on regardless.",
        )
    warn(f"{name} may not be the verifier that {run.store} was trained for: {recorded.model}.")
    return found
