"""The cores of vLLM's linear-attention, Mamba2 and convolution layers, on our kernels.

vLLM keeps the projections and manages the states. Its own cores split a batch into prompts and decoding, in
Python; ours hand the whole batch to one call, which a replay can repeat.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2, Mixer2RMSNormGated
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.utils.torch_utils import LayerNameType
from vllm.v1.attention.backend import AttentionBackend, CommonAttentionMetadata
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from qmoe_kernels.cpu.host_ops import PagedBatch, gated_rms_norm
from qmoe_kernels.cpu.host_recurrence import causal_convolution, delta_rule, state_space
from qmoe_plugin.vllm.compat import replace, replace_kimi_core

from .attention import HostMetadataBuilder, batch_of
from .errors import unsupported

_LAYERS = (QwenGatedDeltaNetAttention, KimiGatedDeltaNetAttention, MambaMixer2, ShortConv)


def install() -> None:
    for layer in _LAYERS:
        replace(layer, "get_attn_backend", lambda self: StateBackend)
        # For prefix caching, the scheduler then ends a step wherever it wants a state kept.
        replace(layer, "get_cache_checkpoint_alignment", lambda self: None)
    replace(gdn_attention, "cpu_gdn_attention_core", _gated_delta_net)
    replace_kimi_core(KimiGatedDeltaNetAttention, _kimi_delta_attention)
    replace(MambaMixer2, "conv_ssm_forward", _mamba2)
    replace(ShortConv, "forward_native", _short_convolution)
    replace(RMSNormGated, "forward_cpu", _gated_norm)
    replace(Mixer2RMSNormGated, "forward_cpu", _mamba2_norm)


def refuse_other_layers(parent: torch.nn.Module, name: str, layer: torch.nn.Module | None) -> None:
    """A module registration hook, so that the refusal comes before any weight is read."""
    if isinstance(layer, MambaBase) and not isinstance(layer, _LAYERS):
        raise unsupported(f"{type(layer).__name__} layers")


@contextmanager
def states_restored() -> Iterator[None]:
    """Undoes what a forward pass does to the states of the current batch."""
    saved = [
        (states, batch.block_table[:, 0], states[batch.block_table[:, 0]])
        for name, layer in get_forward_context().no_compile_layers.items()
        if isinstance(layer, MambaBase) and (batch := batch_of(name))
        for states in layer.kv_cache
    ]
    yield
    for states, blocks, values in saved:
        states[blocks] = values


class StateBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CPU_STATE"

    @staticmethod
    def get_builder_cls() -> type["StateMetadataBuilder"]:
        return StateMetadataBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class StateMetadataBuilder(HostMetadataBuilder):
    def block_table(self, common: CommonAttentionMetadata) -> Tensor:
        """With prefix caching a sequence has a block for each stretch of tokens, and works in the last."""
        caches_prefixes = self.vllm_config.cache_config.enable_prefix_caching
        return mamba_get_block_table_tensor(
            common.block_table_tensor, common.seq_lens, self.kv_cache_spec, caches_prefixes, 0
        )


def _convolve(filters: Any, activation: str | None, x: Tensor, states: Tensor, batch: PagedBatch) -> Tensor:
    if activation not in (None, "silu", "swish"):
        raise unsupported(f"the activation {activation} after a convolution")
    return causal_convolution(x, filters.weight[:, 0], filters.bias, states, batch, activation is not None)


def _gated_delta_net(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType
) -> None:
    name = getattr(layer_name, "value", layer_name)
    if batch := batch_of(name):
        layer = get_forward_context().no_compile_layers[name]
        windows, states = layer.kv_cache
        qkv = _convolve(layer.conv1d, layer.activation, mixed_qkv, windows, batch)
        delta_rule(qkv, a, b, layer.A_log, layer.dt_bias, states, batch, core_attn_out)


def _kimi_delta_attention(
    layer: Any, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
) -> None:
    """`g1` steers the decay, and `g2` gates the output."""
    if not (batch := batch_of(layer.prefix)):
        core_attn_out.zero_()
        return
    (windows, states), out, norm = layer.kv_cache, core_attn_out[0], layer.o_norm
    qkv = _convolve(layer.conv1d, "silu", mixed_qkv, windows, batch)
    delta_rule(qkv, g1[0], beta[0], layer.A_log, layer.dt_bias, states, batch, out, layer.gate_lower_bound)
    out.copy_(gated_rms_norm(out, g2, norm.weight, layer.head_dim, norm.eps, gate_first=False, silu=False))


def _mamba2(layer: Any, projected_states: Tensor, output: Tensor) -> None:
    if not (batch := batch_of(layer.prefix)):
        output.zero_()
        return
    # The gate comes first, unless it has a projection of its own.
    sizes = layer.tped_conv_size, layer.tped_dt_size
    xbc, dt = projected_states[:, -sum(sizes) :].split(sizes, -1)
    windows, states = layer.kv_cache
    xbc = _convolve(layer.conv1d, layer.activation, xbc, windows, batch)
    out = output.unflatten(1, (-1, layer.head_dim))
    state_space(xbc, dt, layer.A, layer.dt_bias, layer.D, states, batch, out)


def _short_convolution(layer: Any, hidden_states: Tensor, output: Tensor) -> None:
    before, after, x = layer.in_proj(hidden_states)[0].chunk(3, -1)
    x = before * x
    if batch := batch_of(layer.prefix):
        x = _convolve(layer.conv, None, x, layer.kv_cache[0], batch)
    output.copy_(layer.out_proj(after * x)[0])


def _gated_norm(layer: Any, x: Tensor, z: Tensor | None = None) -> Tensor:
    if z is None or x.ndim < 2 or type(layer).forward_native is not RMSNormGated.forward_native:
        return layer.forward_native(x, z)
    if layer.group_size not in (None, x.shape[-1]):
        return layer.forward_native(x, z)
    gate_first, silu = not layer.norm_before_gate, layer.activation != "sigmoid"
    return gated_rms_norm(x, z, layer.weight, x.shape[-1], layer.eps, gate_first, silu)


def _mamba2_norm(layer: Any, x: Tensor, gate: Tensor) -> Tensor:
    if not layer.use_rms_norm or layer.n_groups % layer.tp_size:  # A group that spans ranks needs their sum.
        return layer.forward_native(x, gate)
    return gated_rms_norm(x, gate, layer.weight, layer.group_size, layer.variance_epsilon, gate_first=True)
