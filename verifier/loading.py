"""Loads a causal language model in transformers, whole or not at all."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from logging import WARNING, LogRecord
from typing import Any

import torch
import transformers
from transformers.utils import logging

from ..core.errors import DraftcacheError
from ..core.exhaustion import is_out_of_memory, out_of_room_error
from .adapter import merged
from .files import ModelFiles

Model = Any
"""A transformers model. Each class has attributes and arguments of its own."""

# The rest of a GPU's memory is for a batch.
_SHARE_FOR_WEIGHTS = 0.85
# transformers lacks these types, and their own code fails under it.
_SAME_ARCHITECTURE: dict[str | None, str] = {"kimi_k2": "deepseek_v3"}
_SLOW_PATH = re.compile(r"fall(s|ing)? back|fast path|slow|dequantiz", re.IGNORECASE)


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
    base = model.base()
    source = {"revision": base.revision, "trust_remote_code": trust_remote_code}
    with explained(model.name), _quietly():
        config, is_renamed = _load_config(base, trust_remote_code)
        chosen = {"dtype": dtype, "attn_implementation": _faithful_attention(config)}
        chosen |= _placement(base, device, dtype, trust_remote_code)
        chosen |= {"config": config} if is_renamed else {}
        loaded, report = _auto_class(config).from_pretrained(
            base.name, output_loading_info=True, **source | chosen | arguments
        )
        _refuse_partial_load(base.name, report)
        if base != model:
            loaded = merged(loaded, model)
    return loaded.eval().requires_grad_(False)


def load_skeleton(model: ModelFiles, trust_remote_code: bool) -> Model:
    """The model's modules, with no memory behind their weights."""
    with explained(model.name), _quietly():
        config, _ = _load_config(model.base(), trust_remote_code)
        with torch.device("meta"):
            return _auto_class(config).from_config(config, trust_remote_code=trust_remote_code)


def _load_config(model: ModelFiles, trust_remote_code: bool) -> tuple[Any, bool]:
    """Then whether it is read as another model type than it names."""
    fields = model.json("config.json")
    if model_type := _SAME_ARCHITECTURE.get(fields.pop("model_type", None)):
        fields.pop("auto_map", None)
        return transformers.AutoConfig.for_model(model_type, **fields), True
    source: dict[str, Any] = {"revision": model.revision, "trust_remote_code": trust_remote_code}
    return transformers.AutoConfig.from_pretrained(model.name, **source), False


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
    logger, verbosity = logging.get_logger(), logging.get_verbosity()
    # Slow paths are also found later, in the first pass. So a silenced logger keeps the filter.
    stays = verbosity > WARNING or any(_is_worth_showing in x.filters for x in logger.handlers)
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": None}))
    logging.set_verbosity_warning()
    for handler in logger.handlers:
        handler.addFilter(_is_worth_showing)
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        if not stays:
            logging.set_verbosity(verbosity)
            for handler in logger.handlers:
                handler.removeFilter(_is_worth_showing)


def _is_worth_showing(record: LogRecord) -> bool:
    return record.levelno > WARNING or bool(_SLOW_PATH.search(record.getMessage()))
