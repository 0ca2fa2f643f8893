"""Paged attention as a vLLM attention backend."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from qmoe_kernels.cpu.host_ops import TILE, PagedAttention, PagedBatch

from .errors import unsupported


class HostAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16"]

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls() -> type["HostAttention"]:
        return HostAttention

    @staticmethod
    def get_builder_cls() -> type["HostMetadataBuilder"]:
        return HostMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(TILE)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False  # the layout inside a block is the kernel's own


class HostMetadataBuilder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._batch = PagedBatch()

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PagedBatch:
        common = common_attn_metadata
        if common.causal is not True:
            raise unsupported("attention that is not causal")
        return self._batch.set(
            common.query_start_loc, common.seq_lens, self.block_table(common), common.slot_mapping
        )

    def block_table(self, common: CommonAttentionMetadata) -> Tensor:
        return common.block_table_tensor


def batch_of(layer_name: str) -> PagedBatch | None:
    """The current step's batch, or None in a run without a cache."""
    return (get_forward_context().attn_metadata or {}).get(layer_name)


class HostAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.sliding_window, self.logits_soft_cap, self.sinks = sliding_window, logits_soft_cap, sinks
        self._owns_cache = kv_sharing_target_layer_name is None
        self._kernel: PagedAttention | None = None

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: PagedBatch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # a profiling run, without a cache
            return output.zero_()
        if self._kernel is None or self._kernel.cache is not kv_cache:
            self._kernel = PagedAttention(
                kv_cache,
                self.num_heads,
                self.scale,
                self.sliding_window,
                self.logits_soft_cap,
                self.alibi_slopes,
                self.sinks,
            )
        self._kernel(query, key if self._owns_cache else None, value, attn_metadata, output)
        return output
