"""The peers on a GPU: Humming, vLLM's kernels and torch's grouped matmul, as far as they are installed.

Humming and torch have matmuls only. Their routing tables are made outside the timed call and the steps
between the matmuls are compiled, which errs in their favour.
"""

import functools
import importlib.util
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels import CLAMPED_SWIGLU, SWIGLU, Activation, Scheme, quantize
from qmoe_kernels.codes import E4M3_MAX
from qmoe_kernels.schemes import FP8_BLOCK, FP8_CHANNEL, MXFP4, Element, ScaleCode, Shift
from qmoe_plugin.bench.layer import DTYPE, Batch, Call, Contender, Layer, Peer, Routing

Ready = Callable[[Batch], Call]


def _optional(package: str) -> Callable[[Peer], Peer]:
    """A peer that is missing, or cannot run this layer on this device, is left out. The cause is printed."""

    def guard(peer: Peer) -> Peer:
        @functools.wraps(peer)
        def guarded(layer: Layer, scheme: Scheme) -> Iterator[Contender]:
            if importlib.util.find_spec(package) is None:
                return
            try:
                for contender in peer(layer, scheme):
                    contender.load()(layer.batch(1, Routing.EVEN))()
                    yield contender
            except Exception as error:
                print(f"leaving out {peer.__name__}: {type(error).__name__}: {error}", file=sys.stderr)

        return guarded

    return guard


def _size(layer: Layer, *tensors: Tensor | None) -> int:
    """The bytes of all experts, given tensors of the distinct ones."""
    return layer.shape.experts * sum(tensor[0].nbytes for tensor in tensors if tensor is not None)


def _expand(layer: Layer, distinct: Tensor) -> Tensor:
    """Through bytes, since torch cannot index its 8-bit floats."""
    return distinct.contiguous().view(torch.uint8)[layer.source].view(distinct.dtype)


def _activate(projected: Tensor, activation: Activation, bias: Tensor | None, experts: Tensor) -> Tensor:
    return activation(projected.float() + (0 if bias is None else bias[experts])).to(DTYPE)


def _weigh(results: Tensor, places: Tensor, shares: Tensor, bias: Tensor | None, index: Tensor) -> Tensor:
    return (
        ((results[places].float() + (0 if bias is None else bias[index])) * shares[..., None])
        .sum(1)
        .to(DTYPE)
    )


def _per_token_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scale = rows.abs().amax(1).float().clamp(min=1e-12) / E4M3_MAX
    return (rows / scale[:, None]).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), scale


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True, disable=not torch.cuda.is_available())


def _around(
    layer: Layer,
    batch: Batch,
    order: Tensor,
    first: Callable[[Tensor], Tensor],
    second: Callable[[Tensor], Tensor],
) -> Call:
    """The layer around two matmuls whose rows are the token-expert pairs in `order`."""
    shape, experts, places = (
        layer.shape,
        batch.index.flatten()[order],
        order.argsort().view(batch.index.shape),
    )
    x, shares = batch.x, batch.weights
    if shape.weight_on_input:
        # Such models choose one expert for each token.
        x, shares = (x * shares).to(DTYPE), torch.ones_like(shares)

    def call() -> Tensor:
        inner = _compiled(_activate)(first(x), shape.activation, layer.gate_up_bias, experts)
        return _compiled(_weigh)(second(inner), places, shares, layer.down_bias, batch.index)

    return call


def _sorted_layer(layer: Layer, multiply: Callable[[Tensor, int, Tensor], Tensor]) -> Ready:
    """`multiply` takes sorted rows, the number of the projection, and where each expert's rows end."""

    def ready(batch: Batch) -> Call:
        ids, order = batch.index.flatten().sort()
        ends, tokens = ids.bincount(minlength=layer.shape.experts).cumsum(0).int(), order // layer.shape.top_k
        return _around(
            layer, batch, order, lambda x: multiply(x[tokens], 0, ends), lambda x: multiply(x, 1, ends)
        )

    return ready


@_optional("torch")
def torch_bfloat16(layer: Layer, scheme: Scheme) -> Iterator[Contender]:
    def load() -> Ready:
        weights = [_expand(layer, part).mT for part in (layer.gate_up, layer.down)]
        return _sorted_layer(layer, lambda rows, which, ends: torch._grouped_mm(rows, weights[which], ends))

    # On other devices it is a loop that waits on the host.
    capturable = layer.device.type == "cuda" and torch.cuda.get_device_capability(layer.device)[0] in (9, 10)
    size = _size(layer, layer.gate_up, layer.down)
    yield Contender("torch grouped bf16", layer.gate_up, layer.down, load, size, capturable)


@_optional("torch")
def torch_fp8(layer: Layer, scheme: Scheme) -> Iterator[Contender]:
    if scheme.element is not Element.E4M3:
        return
    gate_up, down = quantize(layer.gate_up, FP8_CHANNEL), quantize(layer.down, FP8_CHANNEL)

    def load() -> Ready:
        weights = gate_up[layer.source], down[layer.source]

        def multiply(rows: Tensor, which: int, ends: Tensor) -> Tensor:
            (codes, scale), w = _compiled(_per_token_fp8)(rows), weights[which]
            assert w.row_scale is not None
            return torch._scaled_grouped_mm(
                codes, w.codes.view(codes.dtype).mT, scale, w.row_scale, ends, out_dtype=DTYPE
            )

        return _sorted_layer(layer, multiply)

    yield Contender(
        "torch grouped fp8",
        gate_up.dequantize(),
        down.dequantize(),
        load,
        _size(layer, gate_up.codes, down.codes),
    )


def _humming_configs(scheme: Scheme) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its nearest weight format, and the activations that qmoe would use."""
    element = {Element.E4M3: "float8e4m3", Element.E2M1: "float4e2m1"}.get(
        scheme.element, f"uint{scheme.bits}"
    )
    weights = {
        "dtype": element,
        "group_size": scheme.block_k,
        "group_size_n": scheme.block_n if scheme.block_n > 1 else 0,
        "scale_dtype": {ScaleCode.E8M0: "float8e8m0", ScaleCode.E4M3: "float8e4m3"}.get(
            scheme.scale_code, "bfloat16"
        ),
        "scale_2_type": "tensor" if scheme.scale_code is ScaleCode.E4M3 else None,
        "has_zero_point": scheme.shift in (Shift.OFFSET, Shift.ZERO_POINT),
        "is_fp_zero_point": scheme.shift is Shift.OFFSET,
    }
    coded = scheme in (FP8_BLOCK, FP8_CHANNEL) and torch.cuda.get_device_capability() >= (8, 9)
    return weights, {"dtype": element, "group_size": scheme.block_k} if coded else {}


def padded_groups(index: Tensor, height: int) -> dict[str, Tensor]:
    """Pairs by expert, each expert's filled up to whole tiles with a pair that does not exist."""
    ids, order = index.flatten().sort(stable=True)
    experts, counts = ids.unique_consecutive(return_counts=True)
    runs = [F.pad(run, (0, -len(run) % height), value=len(ids)) for run in order.split(counts.tolist())]
    pairs = torch.cat(runs).int()
    owners = experts.repeat_interleave((counts + height - 1) // height).int()
    return {"sorted_ids": pairs, "expert_ids": owners, "num_tokens_padded": pairs.new_tensor([len(pairs)])}


@_optional("humming")
def humming(layer: Layer, scheme: Scheme) -> Iterator[Contender]:
    from humming.layer import HummingLayer
    from humming.schema.humming import HummingWeightSchema
    from humming.tune import get_heuristics_config

    if scheme.is_float:
        return
    weights, inputs = _humming_configs(scheme)
    schema = HummingWeightSchema.from_config(weights | {"quant_method": "humming"})
    stored = [HummingWeightSchema.quant_tensor(part, schema, DTYPE) for part in (layer.gate_up, layer.down)]
    real = [schema.dequant_tensors(part) for part in stored]

    def load() -> Ready:
        modules = []
        for tensors, values in zip(stored, real, strict=True):
            module = HummingLayer(
                *values.shape[1:], replace(schema), dict(inputs), 256, 128, layer.shape.experts, False, DTYPE
            )
            # A tensor-wide scale is stored as [E, 1].
            parts = {
                name: _expand(layer, part if part.ndim > 1 else part[:, None])
                for name, part in tensors.items()
            }
            module.to(layer.device).load_from_tensors(parts)
            module.transform()
            modules.append(module)

        def bind(module: Any, batch: Batch, top_k: int) -> Callable[[Tensor], Tensor]:
            pairs, tuning = (
                batch.index.numel(),
                get_heuristics_config(module.humming_config, gemm_type="indexed"),
            )
            height = next(config["block_shape"][0] for low, high, config in tuning if low < pairs <= high)
            settings = {
                "compute_config": json.dumps({"gemm_type": "indexed"}),
                "tuning_config": json.dumps(tuning),
            }
            return functools.partial(
                module, top_k=top_k, valid_shape_m=pairs, **settings, **padded_groups(batch.index, height)
            )

        def ready(batch: Batch) -> Call:
            order = torch.arange(batch.index.numel(), device=layer.device)
            return _around(
                layer, batch, order, bind(modules[0], batch, layer.shape.top_k), bind(modules[1], batch, 1)
            )

        return ready

    yield Contender("humming", real[0], real[1], load, _size(layer, *stored[0].values(), *stored[1].values()))


def _vllm_keywords(layer: Layer) -> dict[str, Any]:
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    activation = layer.shape.activation
    name = "swigluoai_uninterleave" if activation == CLAMPED_SWIGLU else activation.function.value
    return {
        "activation": MoEActivation(name if activation.gated else f"{name}_no_mul"),
        "apply_router_weight_on_input": layer.shape.weight_on_input,
    }


@_optional("vllm")
def vllm_triton(layer: Layer, scheme: Scheme) -> Iterator[Contender]:
    if scheme not in (FP8_BLOCK, FP8_CHANNEL) or (
        layer.shape.activation.gated and layer.shape.activation != SWIGLU
    ):
        return
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    gate_up, down, blocks = quantize(layer.gate_up, scheme), quantize(layer.down, scheme), scheme == FP8_BLOCK

    def load() -> Ready:
        weights = gate_up[layer.source], down[layer.source]
        config = fp8_w8a8_moe_quant_config(
            *(w.scale if w.row_scale is None else w.row_scale[..., None] for w in weights),
            w1_bias=layer.gate_up_bias,
            w2_bias=layer.down_bias,
            per_act_token_quant=not blocks,
            per_out_ch_quant=not blocks,
            block_shape=[scheme.block_n, scheme.block_k] if blocks else None,
        )
        codes = [w.codes.view(torch.float8_e4m3fn) for w in weights]
        run = functools.partial(fused_experts, quant_config=config, **_vllm_keywords(layer))
        return lambda batch: functools.partial(run, batch.x, *codes, batch.weights, batch.index)

    yield Contender(
        "vllm triton", gate_up.dequantize(), down.dequantize(), load, _size(layer, gate_up.codes, down.codes)
    )


@_optional("vllm")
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

    (gate_up, *first), (down, *second), activation = (
        prepare(layer.gate_up),
        prepare(layer.down),
        layer.shape.activation,
    )
    clamped = ApplyMoEActivationConfig(activation.limit, activation.alpha, activation.up_offset)
    biases = [
        None if bias is None else torch.stack([*map(marlin_permute_bias, bias)])
        for bias in (layer.gate_up_bias, layer.down_bias)
    ]

    def load() -> Ready:
        w1, w1_scale, w2, w2_scale = (_expand(layer, part) for part in (*first, *second))
        run = functools.partial(
            fused_marlin_moe,
            activation_config=clamped if activation == CLAMPED_SWIGLU else None,
            **_vllm_keywords(layer),
        )
        return lambda batch: functools.partial(
            run, batch.x, w1, w2, *biases, w1_scale, w2_scale, batch.weights, batch.index, kind.id
        )

    yield Contender("vllm marlin", gate_up.mT, down.mT, load, _size(layer, *first, *second))


PEERS: list[Peer] = [humming, vllm_marlin, vllm_triton, torch_bfloat16, torch_fp8]
