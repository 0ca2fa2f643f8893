"""vLLM's whole MoE layers, routing table included. They need vLLM's compiled ops."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qmoe_kernels import CLAMPED_SWIGLU, SWIGLU, Scheme
from qmoe_kernels.schemes import FP8_BLOCK, FP8_CHANNEL, MXFP4, Element
from qmoe_plugin.bench.gpu_peers.stages import Ready, Weights, expand, on_our_codes, size_of
from qmoe_plugin.bench.layer import Contender, Layer


def _keywords(layer: Layer) -> dict[str, Any]:
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    activation = layer.shape.activation
    name = "swigluoai_uninterleave" if activation == CLAMPED_SWIGLU else activation.function.value
    return {
        "activation": MoEActivation(name if activation.gated else f"{name}_no_mul"),
        "apply_router_weight_on_input": layer.shape.weight_on_input,
    }


def vllm_triton(layer: Layer, scheme: Scheme) -> Iterator[Contender]:
    if scheme not in (FP8_BLOCK, FP8_CHANNEL) or (
        layer.shape.activation.gated and layer.shape.activation != SWIGLU
    ):
        return
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    blocks = scheme == FP8_BLOCK

    def load(weights: Weights) -> Ready:
        config = fp8_w8a8_moe_quant_config(
            *(w.scale if w.row_scale is None else w.row_scale[..., None] for w in weights),
            w1_bias=layer.gate_up_bias,
            w2_bias=layer.down_bias,
            per_act_token_quant=not blocks,
            per_out_ch_quant=not blocks,
            block_shape=[scheme.block_n, scheme.block_k] if blocks else None,
        )
        codes = [w.codes.view(torch.float8_e4m3fn) for w in weights]
        run = functools.partial(fused_experts, quant_config=config, **_keywords(layer))
        return lambda batch: functools.partial(run, batch.x, *codes, batch.weights, batch.index)

    yield on_our_codes("vllm triton", layer, scheme, load)


def vllm_marlin(layer: Layer, scheme: Scheme) -> Iterator[Contender]:
    if scheme != MXFP4 and not (scheme.element is Element.UINT and scheme.bits in (4, 8)):
        return
    from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_bias
    from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import rand_marlin_weight_mxfp4_like
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import marlin_quantize
    from vllm.scalar_type import scalar_types

    kind = (
        scalar_types.float4_e2m1f
        if scheme == MXFP4
        else {4: scalar_types.uint4b8, 8: scalar_types.uint8b128}[scheme.bits]
    )

    def prepare(experts: Tensor) -> list[Tensor]:
        """The real values [K, N], codes and scales of the distinct experts."""
        found = [
            rand_marlin_weight_mxfp4_like(w, scheme.block_k)
            if scheme == MXFP4
            else marlin_quantize(w.T, kind, scheme.block_k)
            for w in experts
        ]
        return [
            torch.stack([part.contiguous().view(torch.uint8) for part in parts]).view(parts[0].dtype)
            for parts in zip(*found, strict=True)
        ]

    (gate_up, *first), (down, *second) = prepare(layer.gate_up), prepare(layer.down)
    activation = layer.shape.activation
    clamped = ApplyMoEActivationConfig(activation.limit, activation.alpha, activation.up_offset)
    biases = [
        None if bias is None else torch.stack([*map(marlin_permute_bias, bias)])
        for bias in (layer.gate_up_bias, layer.down_bias)
    ]

    def load() -> Ready:
        w1, w1_scale, w2, w2_scale = (expand(layer, part) for part in (*first, *second))
        run = functools.partial(
            fused_marlin_moe,
            activation_config=clamped if activation == CLAMPED_SWIGLU else None,
            **_keywords(layer),
        )
        return lambda batch: functools.partial(
            run, batch.x, w1, w2, *biases, w1_scale, w2_scale, batch.weights, batch.index, kind.id
        )

    yield Contender("vllm marlin", gate_up.mT, down.mT, load, size_of(layer, *first, *second))
