"""An engine, a codec and a cache format, each as small as its interface allows."""

import json

import numpy as np
import torch

from draftcache.cache.codecs.base import Codec, bytes_of
from draftcache.cache.engines.checks import check_head
from draftcache.cache.exports.base import CacheFormat
from draftcache.cache.prefix_tree import PrefixTree
from draftcache.verifier.capture import capture
from draftcache.verifier.loading import load_model
from draftcache.verifier.read_weights import weights_of_model


class ToyEngine:
    """A whole pass for each segment."""

    def __init__(self, info, layers, settings):
        self._info, self._layers = info, layers
        self._model = load_model(info.files, torch.device("cpu"), torch.float32, False)

    def weights(self):
        return weights_of_model(self._model, self._info, False)

    def check(self, tokens):
        states, logits = self._pass(tokens)
        check_head(self._info.model, self.weights(), states[:, -1], logits)

    def states(self, segments):
        tree = PrefixTree(segments)
        for index in range(len(segments)):
            yield index, self._pass(tree.tokens(tree.path(index)))[0][tree.starts[index] :]

    def close(self):
        del self._model

    @torch.no_grad()
    def _pass(self, tokens):
        with capture(self._model, self._layers) as seen:
            logits = self._model(torch.as_tensor(tokens).long()[None]).logits
        return seen.states[0], logits[0]


class ToyCodec(Codec):
    """An 8-bit float for each value."""

    def encode(self, segments, input_ids):
        return [bytes_of(states.to(torch.float8_e4m3fn)) for states in segments]

    def decode(self, data, sizes, input_ids):
        values = torch.from_numpy(np.array(data)).view(torch.float8_e4m3fn)
        return values.to(self.device, self.dtype).view(-1, *self.shape)


class ToyFormat(CacheFormat):
    """JSON."""

    SAMPLES = "toy/[0-9]*.txt"

    @staticmethod
    def sample_name(index):
        return f"toy/{index}.txt"

    def encode(self, sample):
        return json.dumps({"id": sample.id, "taps": self.taps(sample).tolist()}).encode()

    def settings(self):
        return [f"layers={self.layer_ids}"]
