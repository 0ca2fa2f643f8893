"""Humming's indexed matmul, with the tiles that its own heuristics pick."""

import functools
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from qmoe_kernels import Scheme
from qmoe_kernels.schemes import FP8_BLOCK, FP8_CHANNEL, Element, ScaleCode, Shift
from qmoe_plugin.bench.gpu_peers.stages import Ready, Stage, around, expand, padded_groups, size_of
from qmoe_plugin.bench.layer import DTYPE, Batch, Call, Contender, Layer


def _configs(scheme: Scheme) -> tuple[dict[str, Any], dict[str, Any]]:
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


def humming(layer: Layer, scheme: Scheme) -> Iterator[Contender]:
    from humming.layer import HummingLayer
    from humming.schema.humming import HummingWeightSchema
    from humming.tune import get_heuristics_config

    if scheme.is_float:
        return
    weights, inputs = _configs(scheme)
    schema = HummingWeightSchema.from_config(weights | {"quant_method": "humming"})
    stored = [HummingWeightSchema.quant_tensor(part, schema, DTYPE) for part in (layer.gate_up, layer.down)]
    real = [schema.dequant_tensors(part) for part in stored]

    def load() -> Ready:
        modules = []
        for tensors, values in zip(stored, real, strict=True):
            module = HummingLayer(
                *values.shape[1:], replace(schema), dict(inputs), 256, 128, layer.shape.experts, False, DTYPE
            )
            parts = {name: expand(layer, part) for name, part in tensors.items()}
            module.to(layer.device).load_from_tensors(parts)
            module.transform()
            modules.append(module)

        def bind(module: Any, batch: Batch, top_k: int) -> Stage:
            pairs = batch.index.numel()
            tuning = get_heuristics_config(module.humming_config, gemm_type="indexed")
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
            return around(
                layer, batch, order, bind(modules[0], batch, layer.shape.top_k), bind(modules[1], batch, 1)
            )

        return ready

    yield Contender(
        "humming", real[0], real[1], load, size_of(layer, *stored[0].values(), *stored[1].values())
    )
