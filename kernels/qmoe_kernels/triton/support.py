"""What a weight gets on a device."""

from collections.abc import Hashable, Sequence

import torch

from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.tensor import QuantizedTensor
from qmoe_kernels.triton import vendor
from qmoe_kernels.triton.launch import INTERPRETED, target_of
from qmoe_kernels.triton.matmuls import grouped_tiling
from qmoe_kernels.triton.plans import is_native, quantized_step


def describe(spec: WeightSpec, device: torch.device) -> str:
    if device.type == "cuda" and len(spec.shape) == 2 and vendor.takes_floats(spec):
        return "torch's matmul"
    where = target_of(device).name if device.type == "cuda" else "interpreter" if INTERPRETED else "on a GPU"
    return f"Triton {where}, {f'{spec.input_scheme} activations' if spec.quantize_input else 'weight-only'}"


def quantizes_input(weight: QuantizedTensor, forced: bool) -> bool:
    if weight.input_scheme is None or quantized_step(weight.scheme, weight.input_scheme) is None:
        return False
    return forced or (weight.device.type == "cuda" and is_native(weight.scheme, target_of(weight.device)))


def grouped_token_counts(weights: Sequence[PackedWeight], top_k: int, dtype: torch.dtype) -> list[int]:
    """For a layer that runs as grouped matmuls, the least token count that reaches each set of variants."""
    target, experts = target_of(weights[0].device), weights[0].shape[0]
    floats = any(weight.spec.scheme.is_float for weight in weights)

    # A float16 layer has float32 between its stages.
    dtypes = (dtype, torch.float32) if dtype == torch.float16 else (dtype,)
    kinds = [(weight.spec, each) for weight in weights for each in dtypes]

    def variants(tokens: int) -> Hashable:
        tilings = [grouped_tiling(*kind, target, tokens * top_k, experts) for kind in kinds]
        return *tilings, floats and tokens * top_k >= vendor.MANY_ROWS * experts

    limit = max(vendor.MANY_ROWS * experts, 128 * target.processors) // top_k + 2
    return sorted({variants(tokens): tokens for tokens in range(limit, 0, -1)}.values())
