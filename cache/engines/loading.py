"""Loads a verifier in transformers, and records its states as it runs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import logging

from ...core.errors import DraftcacheError
from ..verifier import VerifierInfo
from .anatomy import Model, anatomy_of, unsupported

# The rest of a GPU's memory is for a batch.
_SHARE_FOR_WEIGHTS = 0.85


def load_verifier(
    info: VerifierInfo,
    device: torch.device,
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    **arguments: Any,
) -> Model:
    """The whole model, ready for inference. Other arguments go to `from_pretrained`.

    On `cuda` with no index, a model that is too large for one GPU spreads over all of them.
    """
    source = {"revision": info.revision, "trust_remote_code": trust_remote_code}
    with explained(info.model), _quietly():
        config = transformers.AutoConfig.from_pretrained(info.model, **source)
        chosen = {"dtype": dtype, "attn_implementation": _faithful_attention(config)}
        chosen |= _placement(info, device, dtype, trust_remote_code)
        model, report = _auto_class(config).from_pretrained(
            info.model, output_loading_info=True, **source | chosen | arguments
        )
    _refuse_partial_load(info.model, report)
    return model.eval().requires_grad_(False)


def load_skeleton(model: str, revision: str | None, trust_remote_code: bool) -> Model:
    """The model's modules, with no memory behind their weights."""
    with explained(model), _quietly():
        config = transformers.AutoConfig.from_pretrained(
            model, revision=revision, trust_remote_code=trust_remote_code
        )
        with torch.device("meta"):
            return _auto_class(config).from_config(config, trust_remote_code=trust_remote_code)


class Captured:
    """The states of the latest forward pass, for the tokens that it was given."""

    def __init__(self, taps: int) -> None:
        self._slots: list[Tensor] = [torch.empty(0)] * (taps + 1)

    @property
    def taps(self) -> Tensor:
        """[batch, tokens, K, H]"""
        return self._stacked(self._slots[:-1])

    @property
    def final(self) -> Tensor:
        """[batch, tokens, H]"""
        return self._slots[-1]

    @property
    def states(self) -> Tensor:
        """[batch, tokens, K + 1, H], with `final` last."""
        return self._stacked(self._slots)

    def _stacked(self, slots: list[Tensor]) -> Tensor:
        return torch.stack([slot.to(self.final) for slot in slots], dim=2)

    def _record_tap(self, slot: int, block: nn.Module, args: Any, kwargs: Any) -> None:
        stream = args[0] if args else kwargs["hidden_states"]
        if stream.ndim != 3:
            raise unsupported(block, f"its residual stream has the shape {list(stream.shape)}")
        self._slots[slot] = stream.clone()  # Some blocks add to their input in place.

    def _record_final(self, _: nn.Module, __: Any, output: Any) -> None:
        self._slots[-1] = output[0]


@contextmanager
def capture(model: Model, layers: Sequence[int]) -> Iterator[Captured]:
    """Record the taps and `final` of each forward pass, with or without a KV cache."""
    anatomy = anatomy_of(model)
    captured = Captured(len(layers))
    with ExitStack() as hooks:
        for slot, layer in enumerate(layers):
            record = partial(captured._record_tap, slot)
            hook = anatomy.blocks[layer].register_forward_pre_hook(record, with_kwargs=True)
            hooks.enter_context(hook)
        hooks.enter_context(anatomy.decoder.register_forward_hook(captured._record_final))
        yield captured


@contextmanager
def explained(model: str) -> Iterator[None]:
    """transformers, the hub and each quantiser raise errors of their own while loading."""
    try:
        yield
    except DraftcacheError:
        raise
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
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
    info: VerifierInfo, device: torch.device, dtype: torch.dtype, trust_remote_code: bool
) -> dict[str, Any]:
    if device.type == "cpu":
        return {}
    if device != torch.device("cuda") or torch.cuda.device_count() == 1:
        return {"device_map": {"": device}}
    room = {
        index: int(torch.cuda.mem_get_info(index)[0] * _SHARE_FOR_WEIGHTS)
        for index in range(torch.cuda.device_count())
    }
    # Quantised weights are counted at full size, so such a model may spread though it would fit.
    size = load_skeleton(info.model, info.revision, trust_remote_code).num_parameters()
    first = torch.cuda.current_device()
    if size * dtype.itemsize <= room[first]:
        return {"device_map": {"": first}}
    return {"device_map": "balanced", "max_memory": room}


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
    """Hide transformers' load report, whose faults are raised as errors instead."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
