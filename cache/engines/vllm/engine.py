"""Runs the verifier in vLLM, through its `extract_hidden_states` method."""

import math
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....core.console import note, warn
from ....core.errors import DraftcacheError
from ....core.exhaustion import tmpdir_error
from ....core.parallel import batched_by
from ....verifier.info import VerifierInfo
from ....verifier.read_weights import weights_of_checkpoint
from ....verifier.weights import VerifierWeights
from ...prefix_tree import Ids, PrefixTree, Segment
from ..base import EngineFailure, EngineSettings, Result
from ..checks import check_head, check_same_states
from ..child_process import ChildProcess, EngineLost
from .launch import VllmLaunch

# Samples go to vLLM in rounds. At most two rounds' files exist at a time.
_BYTES_PER_ROUND = 1 << 30
_TOKENS_PER_ROUND = 1 << 15
_MOST_LOSSES_IN_A_ROW = 4
_CHECKED_TOKENS = 512  # Several blocks of vLLM's prefix cache.
_READ_ITS_LOG = "Read vLLM's messages above. --engine-arg K=V passes it arguments."


class VllmEngine:
    def __init__(self, info: VerifierInfo, layers: Sequence[int], settings: EngineSettings) -> None:
        self._info, self._launch = info, VllmLaunch.of(info, layers, settings)
        self._row = (len(layers) + 1, info.hidden_size)
        self._weights = weights_of_checkpoint(info, settings.trust_remote_code)
        self._busy = False
        self._vllm = self._start()

    def weights(self) -> VerifierWeights:
        return self._weights

    def check(self, tokens: NDArray[Any]) -> None:
        sample = tokens[: min(_CHECKED_TOKENS, self._vllm.longest)].astype(np.int64)
        prompts = [sample[:end] for end in np.unique(np.linspace(1, len(sample), 4, dtype=int))]
        states, logprobs = self._checked(prompts, forget=True)
        final = self._weights.normalize(torch.stack([each[-1, -1] for each in states]))
        check_head(self._info.model, self._weights, final, logprobs)
        [again], _ = self._checked([sample], forget=False)  # This time from vLLM's prefix cache.
        remedy = "Add --engine-arg enable_prefix_caching=false."
        check_same_states(self._info.model, again, states[-1], remedy)

    def states(self, segments: Sequence[Segment]) -> Iterator[Result]:
        tree = PrefixTree(segments)
        missing = dict.fromkeys(range(len(segments)), EngineFailure("vLLM gave nothing"))
        for leaf, sample in self._samples(tree):
            for index in filter(missing.__contains__, tree.path(leaf)):
                if isinstance(sample, EngineFailure):
                    missing[index] = sample  # Another sample may yet bring a shared segment.
                    continue
                del missing[index]
                states = sample[tree.starts[index] : tree.end(index)].clone()
                states[:, -1] = self._weights.normalize(states[:, -1])
                yield index, states
        yield from missing.items()

    def close(self) -> None:
        self._vllm.close(patient=not self._busy)

    def _start(self) -> ChildProcess:
        note(f"Starting vLLM with {self._info.model}.")
        try:
            return self._launch.start()
        except EngineLost as error:
            raise DraftcacheError(f"vLLM did not start: {error}.", _READ_ITS_LOG) from error

    def _samples(self, tree: PrefixTree) -> Iterator[Result]:
        """Each leaf's whole sample, with the last stream still before the final norm."""
        longest = self._vllm.longest
        for leaf in tree.leaves:
            if tree.end(leaf) > longest:
                yield leaf, EngineFailure(f"longer than the {longest:,} tokens that vLLM takes")
        leaves = [leaf for leaf in tree.leaves if tree.end(leaf) <= longest]
        rounds = deque(self._rounds(tree, leaves))
        previous: Iterator[Result] = iter(())
        losses, first = 0, True
        while rounds:
            leaves = rounds.popleft()
            prompts = [tree.tokens(tree.path(leaf)) for leaf in leaves]
            # Earlier shards must not change this one's batches, so their prefixes are forgotten.
            self._submit(prompts, forget=first)
            yield from previous
            try:
                previous = zip(leaves, map(self._load, self._outputs(), prompts), strict=True)
                losses, first = 0, False
            except EngineLost as error:
                losses += 1
                yield from self._after_loss(error, losses, leaves, rounds)
        yield from previous

    def _after_loss(
        self, error: EngineLost, losses: int, leaves: list[int], rounds: deque[list[int]]
    ) -> Iterator[Result]:
        """Send a lost round's samples one by one, so that only the one at fault fails."""
        if losses > _MOST_LOSSES_IN_A_ROW:
            raise DraftcacheError(f"vLLM failed {losses} times in a row: {error}.", _READ_ITS_LOG)
        warn(f"vLLM failed, and will be restarted: {error}.")
        if len(leaves) == 1:
            yield leaves[0], EngineFailure(f"vLLM failed: {error}")
        else:
            rounds.extendleft([leaf] for leaf in reversed(leaves))

    def _rounds(self, tree: PrefixTree, leaves: list[int]) -> Iterator[list[int]]:
        budget = min(_TOKENS_PER_ROUND, _BYTES_PER_ROUND // (2 * self._row[0] * self._row[1]))
        return batched_by(leaves, tree.end, budget)

    def _submit(self, prompts: list[Ids], forget: bool, logprobs: bool = False) -> None:
        if self._busy:  # The caller left a round behind, whose reply would pass for this one's.
            self._vllm.close(patient=False)
        if not self._vllm.is_alive:
            self._vllm = self._start()
        request = {"prompts": [p.tolist() for p in prompts], "forget": forget, "logprobs": logprobs}
        self._vllm.send(request, self._launch.timeout)
        self._busy = True

    def _outputs(self) -> list[dict[str, Any]]:
        outputs: list[dict[str, Any]] = self._vllm.receive(self._launch.timeout)["outputs"]
        self._busy = False
        return outputs

    def _load(self, output: dict[str, Any], prompt: Ids) -> Tensor | EngineFailure:
        if not output["path"]:
            return EngineFailure("vLLM did not finish writing its states in time")
        path = Path(output["path"])
        try:
            tensors = safetensors.torch.load_file(path)
        except (OSError, safetensors.SafetensorError) as error:
            # On a GPU, vLLM writes from a thread whose errors it only logs.
            if shutil.disk_usage(path.parent).free < 2 * len(prompt) * math.prod(self._row):
                raise tmpdir_error("it has no room for vLLM's states") from error
            return EngineFailure(f"vLLM left no readable states in {path.parent} ({error})")
        finally:
            path.unlink(missing_ok=True)
            Path(f"{path}.lock").unlink(missing_ok=True)
        if not np.array_equal(tensors["token_ids"].numpy(), prompt):
            return EngineFailure("vLLM returned the states of other tokens")
        states, shape = tensors["hidden_states"], [len(prompt), *self._row]
        if list(states.shape) != shape:
            return EngineFailure(f"vLLM returned states of shape {list(states.shape)}, not {shape}")
        return states

    def _checked(self, prompts: list[Ids], forget: bool) -> tuple[list[Tensor], Tensor]:
        """States, and log-probabilities after each prompt. Any failure here ends the run."""
        self._submit(prompts, forget, logprobs=True)
        try:
            outputs = self._outputs()
        except EngineLost as error:
            raise DraftcacheError(
                f"vLLM failed on the first sample: {error}.", _READ_ITS_LOG
            ) from error
        samples = []
        for sample in map(self._load, outputs, prompts):
            if isinstance(sample, EngineFailure):
                raise DraftcacheError(f"On the first sample, {sample.reason}.", _READ_ITS_LOG)
            samples.append(sample)
        return samples, torch.tensor([output["logprobs"] for output in outputs])
