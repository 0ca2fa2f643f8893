"""What a weight gets on a device, and the token counts that reach every variant of its kernels."""

from collections.abc import Callable, Hashable, Sequence

import torch

from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.schemes import NVFP4
from qmoe_kernels.tensor import QuantizedTensor
from qmoe_kernels.triton import vendor
from qmoe_kernels.triton.launch import INTERPRETED, target_of
from qmoe_kernels.triton.matmuls import dense_tiling, routed_tiling
from qmoe_kernels.triton.moe import SCANNED_PAIRS, moe_tilings
from qmoe_kernels.triton.plans import MOST_ROWS, is_native, quantized_step


def describe(spec: WeightSpec, device: torch.device) -> str:
    if device.type == "cuda" and len(spec.shape) == 2 and vendor.takes_floats(spec):
        return "torch's matmul"
    where = target_of(device).name if device.type == "cuda" else "interpreter" if INTERPRETED else "on a GPU"
    return f"Triton {where}, {f'{spec.input_scheme} activations' if spec.quantize_input else 'weight-only'}"


def quantizes_input(weight: QuantizedTensor, forced: bool) -> bool:
    if weight.input_scheme is None or quantized_step(weight.scheme, weight.input_scheme) is None:
        return False
    return forced or (weight.device.type == "cuda" and is_native(weight.scheme, target_of(weight.device)))


def _distinct(choose: Callable[[int], Hashable], limit: int) -> list[int]:
    """The least token count for each choice that counts up to `limit` lead to."""
    return sorted({choose(tokens): tokens for tokens in range(limit, 0, -1)}.values())


def matmul_token_counts(weight: PackedWeight, dtype: torch.dtype) -> list[int]:
    """Past the limit, tiles are as tall as they get and fill the device."""
    target = target_of(weight.device)
    limit = max(MOST_ROWS, 32 * target.processors)
    counts = _distinct(lambda tokens: dense_tiling(weight.spec, dtype, target, tokens), limit)
    return (
        [*counts, vendor.MANY_ROWS] if weight.spec.quantize_input and weight.spec.scheme == NVFP4 else counts
    )


def moe_token_counts(
    gate_up: Sequence[PackedWeight], down: PackedWeight, top_k: int, dtype: torch.dtype, fused: bool
) -> list[int]:
    target, experts = target_of(down.device), down.shape[0]

    def choose(tokens: int) -> Hashable:
        pairs = tokens * top_k
        if fused:
            return tuple(moe_tilings(gate_up[0].spec, down.spec, dtype, target, pairs))
        weights = (*gate_up, down)
        tilings = tuple(routed_tiling(weight.spec, dtype, target, pairs, experts) for weight in weights)
        return tilings, any(
            weight.spec.scheme.is_float for weight in weights
        ) and pairs >= vendor.MANY_ROWS * experts

    return _distinct(
        choose, max(SCANNED_PAIRS, vendor.MANY_ROWS * experts, 32 * target.processors) // top_k + 2
    )
