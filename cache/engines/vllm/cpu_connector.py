"""Saves hidden states from vLLM on a CPU, where its own connector asks for CUDA streams."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    ExampleHiddenStatesConnector,
)


class CpuHiddenStatesConnector(ExampleHiddenStatesConnector):  # type: ignore[misc]
    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        super().register_kv_caches(kv_caches)
        self._blocks = kv_caches[self.cache_layers[0]]  # [blocks, streams, tokens, H]

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._step_saves = connector_metadata.pending_saves

    def wait_for_save(self) -> None:
        """Files appear whole, so they need no locks."""

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str] | None, Any]:
        if not self.has_connector_metadata() or get_tensor_model_parallel_rank() != 0:
            return None, None
        for save in self._step_saves:
            rows = self._blocks[torch.tensor(save.block_ids)].transpose(1, 2).flatten(0, 1)
            states = rows[: len(save.token_ids)].contiguous()
            save_file(
                {"hidden_states": states, "token_ids": save.token_ids}, f"{save.filename}.new"
            )
            Path(f"{save.filename}.new").replace(save.filename)
        return {save.req_id for save in self._step_saves} or None, None
