"""Loads a causal language model in transformers, whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.utils import logging

from ..core.errors import DraftcacheError
from ..core.exhaustion import is_out_of_memory, out_of_room_error
from .files import ModelFiles

Model = Any
"""A transformers model. Each class has attributes and arguments of its own."""

# The rest of a GPU's memory is for a batch.
_SHARE_FOR_WEIGHTS = 0.85


def load_model(
    model: ModelFiles,
    device: torch.device,
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    **arguments: Any,
) -> Model:
    """The whole model, ready for inference. Other arguments go to `from_pretrained`.

    On `cuda` with no index, a model that is too large for one GPU spreads over all of them.
    """
    # Newer GPUs default to cuDNN's attention, which plans afresh for every shape that it meets.
    torch.backends.cuda.enable_cudnn_sdp(False)
    source = {"revision": model.revision, "trust_remote_code": trust_remote_code}
    with explained(model.name), _quietly():
        config = transformers.AutoConfig.from_pretrained(model.name, **source)
        chosen = {"dtype": dtype, "attn_implementation": _faithful_attention(config)}
        chosen |= _placement(model, device, dtype, trust_remote_code)
        loaded, report = _auto_class(config).from_pretrained(
            model.name, output_loading_info=True, **source | chosen | arguments
        )
    _refuse_partial_load(model.name, report)
    return loaded.eval().requires_grad_(False)


def load_skeleton(model: ModelFiles, trust_remote_code: bool) -> Model:
    """The model's modules, with no memory behind their weights."""
    with explained(model.name), _quietly():
        config = transformers.AutoConfig.from_pretrained(
            model.name, revision=model.revision, trust_remote_code=trust_remote_code
        )
        with torch.device("meta"):
            return _auto_class(config).from_config(config, trust_remote_code=trust_remote_code)


@contextmanager
def explained(model: str) -> Iterator[None]:
    """transformers, the hub and each quantiser raise errors of their own while loading."""
    try:
        yield
    except DraftcacheError:
        raise
    except Exception as error:
        if no_room := out_of_room_error(error):
            raise no_room from error
        if is_out_of_memory(error):
            remedy = "Free some memory, make more GPUs visible, or use a quantised checkpoint."
        elif "trust_remote_code" in str(error):
            remedy = "If you trust the model's own code, add --trust-remote-code."
        elif isinstance(error, ImportError):
            remedy = "Install the package that this model needs."
        else:
            remedy = "Check that it is a whole causal language model that transformers can load."
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise DraftcacheError(f"Could not load {model}: {cause}.", remedy) from error


def _auto_class(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _faithful_attention(config: Any) -> str | None:
    """The default, SDPA, can't cap scores, and some transformers versions drop the cap silently."""
    capped = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    return "eager" if capped else None


def _placement(
    model: ModelFiles,
    device: torch.device,
    dtype: torch.dtype,
    trust_remote_code: bool,
) -> dict[str, Any]:
    if device.type == "cpu":
        return {}
    if device != torch.device("cuda") or torch.cuda.device_count() == 1:
        return {"device_map": {"": device}}
    # Quantised weights are counted at full size, so such a model may spread though it would fit.
    size = load_skeleton(model, trust_remote_code).num_parameters() * dtype.itemsize
    first = torch.cuda.current_device()
    if size <= _room(first):
        return {"device_map": {"": first}}
    rooms = {gpu: _room(gpu) for gpu in range(torch.cuda.device_count())}
    return {"device_map": "balanced", "max_memory": rooms}


def _room(gpu: int) -> int:
    return int(torch.cuda.mem_get_info(gpu)[0] * _SHARE_FOR_WEIGHTS)


def _refuse_partial_load(model: str, report: dict[str, Any]) -> None:
    """transformers only warns, then runs with random weights or with unscaled quantised ones."""
    scales = sorted(key for key in report["unexpected_keys"] if ".weight_scale" in key)
    if scales:
        raise DraftcacheError(
            f"{model} is quantised in a way that transformers did not apply ({scales[0]}).",
            "Use --engine vllm, or install the package for its quantisation method.",
        )
    if report["missing_keys"]:
        raise DraftcacheError(
            f"{model} lacks weights that its config calls for: {min(report['missing_keys'])}.",
            "Download or save the model again.",
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' load report, whose faults are raised as errors instead.

    Its bars show on a terminal alone, which is what tqdm takes `disable=None` to mean.
    """
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": None}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
