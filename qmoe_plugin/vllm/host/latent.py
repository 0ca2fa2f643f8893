"""Multi-head latent attention (MLA) over its compressed cache.

`kv_b_proj` would expand a cached vector into each head's key and value. Its key half is applied to the query
instead, and its value half to the result.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.v1.attention.backend import MLAAttentionImpl

from qmoe_kernels import grouped_matmul
from qmoe_kernels.cpu.host_ops import latent_attention
from qmoe_plugin.vllm.compat import add_latent_lora

from .attention import HostAttentionBackend, batch_of
from .errors import unsupported
from .layers import packed_view


class HostLatentBackend(HostAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CPU_MLA"

    @staticmethod
    def get_impl_cls() -> type["HostLatentAttention"]:  # type: ignore[override]
        return HostLatentAttention

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return False

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return False


class HostLatentAttention(MLAAttentionImpl):
    """vLLM's layer wants one of these, but `forward` below needs nothing of it."""

    def __init__(self, **options: Any) -> None:
        pass

    def forward_mqa(self, *arguments: Any) -> NoReturn:
        raise unsupported("this model's own variant of MLA", "Set VLLM_MLA_DISABLE=1 to try plain attention.")


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    """x [heads, tokens, inputs] times weight [heads, inputs, outputs]."""
    heads, tokens, _ = x.shape
    if not weight.mT.is_contiguous():  # vLLM has just loaded it, as a view of `kv_b_proj`.
        weight.data = weight.mT.contiguous().mT
    bounds = torch.arange(heads + 1) * tokens
    return grouped_matmul(x.flatten(0, 1), packed_view(weight, transposed=True), bounds).unflatten(
        0, (heads, -1)
    )


def forward(
    layer: MLAAttention,
    q: Tensor,
    kv_c_normed: Tensor,
    k_pe: Tensor,
    output_shape: Any = None,
    **unused: None,
) -> Tensor:
    """Stands in for vLLM's, which splits the batch into prompts and decoding."""
    if not (batch := batch_of(layer.layer_name)):
        return q.new_zeros(output_shape)
    plain, rotated = q.transpose(0, 1).split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], -1)
    absorbed = _by_head(plain, layer.W_UK_T)
    add_latent_lora(layer, plain, absorbed.transpose(0, 1), is_query=True)
    query = torch.cat([absorbed.transpose(0, 1), rotated.transpose(0, 1)], -1)
    key = torch.cat([kv_c_normed, k_pe.flatten(1)], -1)
    mixed = latent_attention(query, key, layer.kv_cache, batch, layer.scale, layer.kv_lora_rank).transpose(
        0, 1
    )
    out = _by_head(mixed, layer.W_UV).transpose(0, 1).contiguous()
    add_latent_lora(layer, mixed, out, is_query=False)
    return out.view(output_shape)
