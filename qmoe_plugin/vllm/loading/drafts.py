"""Draft models, which vLLM gives the target's embedding and head unless they have others of their own."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import StoredWeight
from qmoe_plugin.checkpoint.stored import values_of

_ROWS_AT_ONCE = 4096


def with_own_quantization(vllm_config: Any, draft_config: Any) -> Any:
    """For a draft that does not ask for qmoe. Some are built with whatever the target's config holds."""
    own = copy.copy(vllm_config)
    own.quant_config = VllmConfig.get_quantization_config(draft_config, vllm_config.load_config)
    return own


class AwaitingTarget(UnquantizedEmbeddingMethod):
    """For an embedding or head that a draft's checkpoint lacks. It holds no memory."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _check(self, layer: Any) -> None:
        if layer.weight.is_meta:
            raise QmoeError(f"the draft has no tensor for {self._name}.weight, and is not given the target's")

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        pass

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        self._check(layer)
        return super().apply(layer, x, bias)

    def embedding(self, layer: nn.Module, ids: Tensor) -> Tensor:
        self._check(layer)
        return super().embedding(layer, ids)


def disown_copies(
    draft: nn.Module, tables: dict[str, StoredWeight], own: dict[nn.Module, StoredWeight]
) -> None:
    """vLLM drops a draft's copy of the target's table only if it can compare their `weight`.

    `tables` are the target's, by the flag that keeps a draft's own. `own` are the draft's, if qmoe read them.
    """
    layers: dict[str, Any] = {
        "has_own_lm_head": getattr(draft, "lm_head", None),
        "has_own_embed_tokens": getattr(getattr(draft, "model", None), "embed_tokens", None),
    }
    for flag, layer in layers.items():
        if getattr(draft, flag, False) and flag in tables and _holds(layer, own.get(layer), tables[flag]):
            setattr(draft, flag, False)


def flag_of(layer: nn.Module) -> str:
    return "has_own_lm_head" if isinstance(layer, ParallelLMHead) else "has_own_embed_tokens"


def _holds(layer: Any, own: StoredWeight | None, table: StoredWeight) -> bool:
    """Whether this rank's rows are the table's. A difference usually shows in the first ones."""
    if (getattr(layer, "org_vocab_size", 0), getattr(layer, "embedding_dim", 0)) != tuple(table.shape):
        return False
    if own is None and not hasattr(layer, "weight"):
        return False
    first, stop = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
    for start in range(first, stop, _ROWS_AT_ONCE):
        rows = range(start, min(stop, start + _ROWS_AT_ONCE))
        found = values_of(own.read(rows)) if own else layer.weight[start - first : rows.stop - first].cpu()
        if not torch.equal(found, values_of(table.read(rows)).to(found.dtype)):
            return False
    return True
