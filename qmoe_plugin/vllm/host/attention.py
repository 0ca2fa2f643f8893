"""Paged attention as a vLLM attention backend."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from .platform import unsupported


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
        return [MultipleOf(16)]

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


@dataclass
class PagedBatch:
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slots: Tensor


class HostMetadataBuilder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PagedBatch:
        common = common_attn_metadata
        if common.causal is not True:
            raise unsupported("attention that is not causal")
        return PagedBatch(
            common.query_start_loc, common.seq_lens, common.block_table_tensor, common.slot_mapping
        )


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
        self.owns_cache = kv_sharing_target_layer_name is None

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
        batch, size, d = attn_metadata, kv_cache.shape[2], self.head_size
        if self.owns_cache:
            slots = batch.slots.clamp_min(0)
            kv_cache[slots // size, :, slots % size] = torch.cat([key, value], -1)
        bounds = batch.query_start_loc.tolist()
        for i, length in enumerate(batch.seq_lens.tolist()):
            q = query[bounds[i] : bounds[i + 1]].float()
            kv = (
                kv_cache[batch.block_table[i, : -(-length // size)]].transpose(0, 1).flatten(1, 2)[:, :length]
            )
            kv = kv.float().repeat_interleave(self.num_heads // self.num_kv_heads, 0)
            scores = q.transpose(0, 1) @ kv[..., :d].mT * self.scale
            if self.logits_soft_cap:
                scores = (scores / self.logits_soft_cap).tanh() * self.logits_soft_cap
            age = torch.arange(length - len(q), length)[:, None] - torch.arange(length)
            if self.alibi_slopes is not None:
                scores -= self.alibi_slopes[:, None, None] * age
            scores.masked_fill_((age < 0) | (age >= (self.sliding_window or length)), -torch.inf)
            if self.sinks is not None:
                scores = torch.cat([scores, self.sinks.float()[:, None, None].expand(-1, len(q), 1)], -1)
            output[bounds[i] : bounds[i + 1]] = (scores.softmax(-1)[..., :length] @ kv[..., d:]).transpose(
                0, 1
            )
        return output
