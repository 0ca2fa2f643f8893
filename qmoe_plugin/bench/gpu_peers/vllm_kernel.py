"""vLLM's Triton kernel for block FP8, with its own launcher and tile tables, from its source files alone."""

import functools
import json
import os
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels import QuantizedTensor, Scheme
from qmoe_kernels.schemes import FP8_BLOCK
from qmoe_plugin.bench.gpu_peers.stages import (
    Ready,
    Weights,
    around,
    compiled,
    on_our_codes,
    padded_groups,
    to_fp8,
)
from qmoe_plugin.bench.gpu_peers.vllm_files import define_functions
from qmoe_plugin.bench.layer import DTYPE, Batch, Call, Contender, Layer

_FOLDER = "model_executor/layers/fused_moe"
_FUNCTIONS = (
    *("write_zeros_to_output", "fused_moe_kernel", "invoke_fused_moe_triton_kernel"),
    *("get_config_file_name", "get_moe_configs", "get_default_config"),
)
_BLOCK = 128


@functools.cache
def _functions(device: torch.device) -> SimpleNamespace:
    """vLLM's functions, among stand-ins for what they ask of the rest of vLLM."""
    import triton
    import triton.language as tl

    def ignore(*arguments: object, **keywords: object) -> None:
        pass

    # The interpreter takes the paths of an H100.
    on_gpu, rocm = device.type == "cuda", torch.version.hip is not None
    major, minor = torch.cuda.get_device_capability(device) if on_gpu else (9, 0)
    name = torch.cuda.get_device_name(device) if on_gpu else device.type
    scope = {module.__name__: module for module in (functools, json, os, torch, triton)} | {
        "__name__": "vllm_fused_moe",
        "Any": Any,
        "tl": tl,
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=None),
        "logger": SimpleNamespace(info_once=ignore, warning_once=ignore),
        "current_platform": SimpleNamespace(
            is_cuda=lambda: not rocm,
            is_rocm=lambda: rocm,
            is_device_capability=lambda number: number == 10 * major + minor,
            is_device_capability_family=lambda number: number // 10 == major,
        ),
        "get_device_name_as_file_name": lambda: re.sub(r"[\s/]+", "_", name),
        "resolve_moe_use_td": lambda: False,
        "warn_if_moe_use_td_ineffective": ignore,
        # Its descriptors of weights are made on the host, and need no memory from Triton.
        "set_triton_allocator": ignore,
    }
    define_functions(f"{_FOLDER}/utils.py", ["enable_swap_ab"], scope)
    define_functions(f"{_FOLDER}/fused_moe.py", _FUNCTIONS, scope)
    return SimpleNamespace(**scope)


def _tiles(layer: Layer, tokens: int) -> dict[str, int]:
    """From vLLM's table for this device and shape if it has one, or else from its rule."""
    vllm, shape = _functions(layer.device), layer.shape
    if table := vllm.get_moe_configs(shape.experts, shape.intermediate, "fp8_w8a8", _BLOCK, _BLOCK):
        return table[min(table, key=lambda count: abs(count - tokens))]
    sizes = tokens, shape.experts, shape.intermediate, shape.hidden, shape.top_k
    return vllm.get_default_config(*sizes, "fp8_w8a8", [_BLOCK, _BLOCK])


def _routing(layer: Layer, index: Tensor, height: int) -> tuple[Tensor | None, Tensor, Tensor]:
    """Sorted pairs, each tile's expert, and the rows in all. With few pairs, vLLM gives each a tile."""
    if 4 * index.numel() <= layer.shape.experts:
        return None, index.flatten(), index.new_tensor([index.numel() * height])
    table = padded_groups(index, height)
    return table["sorted_ids"], table["expert_ids"], table["num_tokens_padded"]


def _quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    width = rows.shape[1]
    codes, scale = to_fp8(F.pad(rows, (0, -width % _BLOCK)).unflatten(1, (-1, _BLOCK)))
    return codes.flatten(1)[:, :width], scale


def vllm_kernel(layer: Layer, scheme: Scheme) -> Iterator[Contender]:
    if scheme != FP8_BLOCK:
        return
    vllm = _functions(layer.device)

    def load(weights: Weights) -> Ready:
        def ready(batch: Batch) -> Call:
            tiles = _tiles(layer, len(batch.x))
            routing = _routing(layer, batch.index, tiles["BLOCK_SIZE_M"])

            def multiply(weight: QuantizedTensor, top_k: int, rows: Tensor) -> Tensor:
                codes, scale = compiled(_quantize_rows)(rows)
                out = rows.new_empty(*batch.index.shape, weight.shape[1], dtype=DTYPE)
                vllm.invoke_fused_moe_triton_kernel(
                    *(codes, weight.codes.view(codes.dtype), out, scale, weight.scale, None, *routing),
                    mul_routed_weight=False,
                    top_k=top_k,
                    config=tiles,
                    compute_type=vllm.tl.bfloat16,
                    use_fp8_w8a8=True,
                    use_int8_w8a8=False,
                    use_int8_w8a16=False,
                    use_int4_w4a16=False,
                    per_channel_quant=False,
                    block_shape=[_BLOCK, _BLOCK],
                )
                return out.flatten(0, 1)

            first = functools.partial(multiply, weights[0], layer.shape.top_k)
            second = functools.partial(multiply, weights[1], 1)
            return around(layer, batch, torch.arange(batch.index.numel(), device=layer.device), first, second)

        return ready

    yield on_our_codes("vllm kernel", layer, scheme, load)
