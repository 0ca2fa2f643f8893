"""Multi-head latent attention (MLA) over its compressed cache.

`kv_b_proj` expands a cached vector into each head's key and value. For few queries it is *absorbed* instead:
its key half is applied to the query, and its value half to the result. That triples the work for each pair of
tokens, so with many queries the expansion pays.
"""

from itertools import groupby, pairwise
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.v1.attention.backend import MLAAttentionImpl

from qmoe_kernels import grouped_matmul
from qmoe_kernels.cpu.host_ops import TILE, PagedAttention, PagedBatch, latent_attention
from qmoe_plugin.vllm.compat import add_latent_lora

from .attention import HostAttentionBackend, batch_of
from .errors import unsupported
from .layers import packed_view

MANY_QUERIES = 128
_EXPANDED_BYTES = 2 << 30
"""The most that one sequence's expanded keys and values may take."""
_PIECE = 128 * TILE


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


def forward(
    layer: MLAAttention, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, output_shape: Any, **unused: None
) -> Tensor:
    """Stands in for vLLM's. Small steps read no value in Python, so they can be replayed."""
    if not (batch := batch_of(layer.layer_name)):
        return q.new_zeros(output_shape)
    key = torch.cat([kv_c_normed, k_pe.flatten(1)], -1)
    # An adapter follows the batch's tokens, so it cannot be applied to a part of them or to cached ones.
    if batch.tokens < MANY_QUERIES or hasattr(layer.kv_b_proj, "apply_mla_absorbed_kv_b_lora"):
        return _absorbed(layer, q, key, batch).view(output_shape)

    starts, lengths, out = batch.query_starts.tolist(), batch.lengths.tolist(), q.new_zeros(output_shape)
    longest = _EXPANDED_BYTES // (layer.num_heads * 2 * _padded_size(layer) * q.element_size())
    for expands, run in groupby(
        range(len(lengths)), lambda s: starts[s + 1] - starts[s] >= MANY_QUERIES and lengths[s] <= longest
    ):
        sequences = list(run)
        for part in [[s] for s in sequences] if expands else [sequences]:
            rows, attend = slice(starts[part[0]], starts[part[-1] + 1]), _expanded if expands else _absorbed
            out[rows] = attend(layer, q[rows], key[rows], batch.part(part[0], part[-1] + 1)).flatten(1)
    return out


def _absorbed(layer: MLAAttention, q: Tensor, key: Tensor, batch: PagedBatch) -> Tensor:
    plain, rotated = q.split([layer.qk_nope_head_dim, layer.qk_rope_head_dim], -1)
    absorbed = _by_head(plain, layer.W_UK_T)
    add_latent_lora(layer, plain.transpose(0, 1), absorbed, is_query=True)
    query = torch.cat([absorbed, rotated], -1)
    mixed = latent_attention(query, key, layer.kv_cache, batch, layer.scale, layer.kv_lora_rank)
    out = _by_head(mixed, layer.W_UV).contiguous()
    add_latent_lora(layer, mixed.transpose(0, 1), out, is_query=False)
    return out


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    """x [tokens, heads, inputs] times weight [heads, inputs, outputs]."""
    tokens, heads, _ = x.shape
    if not weight.mT.is_contiguous():  # vLLM has just loaded it, as a view of `kv_b_proj`.
        weight.data = weight.mT.contiguous().mT
    rows, bounds = x.transpose(0, 1).flatten(0, 1), torch.arange(0, (heads + 1) * tokens, tokens)
    out = grouped_matmul(rows, packed_view(weight, transposed=True), bounds)
    return out.unflatten(0, (heads, tokens)).transpose(0, 1)


def _padded_size(layer: MLAAttention) -> int:
    """Plain attention takes keys and values of one size."""
    return max(layer.qk_head_dim, layer.v_head_dim)


def _expanded(layer: MLAAttention, q: Tensor, key: Tensor, batch: PagedBatch) -> Tensor:
    """One sequence, through a plain cache of one block that lasts for this call."""
    cache, heads, size, length = layer.kv_cache, layer.num_heads, _padded_size(layer), int(batch.lengths)
    block_size, past = cache.shape[1], length - len(q)
    cache[batch.slots // block_size, batch.slots % block_size] = key
    plain = PagedAttention(q.new_empty(1, heads, -(-length // TILE) * TILE, 2 * size), heads, layer.scale)

    def padded(x: Tensor) -> Tensor:
        return x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1]))

    # Earlier tokens go in a piece at a time, with no queries.
    for first, end in pairwise([*range(0, past, _PIECE), past, length]):
        at, asks = torch.arange(first, end), end == length
        cached = cache[batch.block_table[0, at // block_size], at % block_size]
        latent, rotated = cached.split([layer.kv_lora_rank, layer.qk_rope_head_dim], -1)
        both = layer.kv_b_proj(latent.contiguous())[0].unflatten(1, (heads, -1))
        keys, values = both.split([layer.qk_nope_head_dim, layer.v_head_dim], -1)
        keys = torch.cat([keys, rotated[:, None].expand(-1, heads, -1)], -1)
        piece = PagedBatch().set(torch.tensor([0, len(q) * asks]), torch.tensor([end]), torch.zeros(1, 1), at)
        out = q.new_empty(len(at), heads, size)
        plain(padded(q) if asks else out, padded(keys), padded(values), piece, out)
    return out[..., : layer.v_head_dim]
