"""Argument checks that the ops share."""

import torch
from torch import Tensor

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.packed import PackedWeight
from qmoe_kernels.tensor import FLOAT_DTYPES

INDEX_DTYPES = (torch.int32, torch.int64)


def check_weight(name: str, weight: PackedWeight, axes: str) -> None:
    """`axes` has a letter for each axis, as in "ENK"."""
    if len(weight.shape) != len(axes):
        raise QmoeError(f"expected {name} of shape [{', '.join(axes)}], found {list(weight.shape)}")


def check_tensor(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES,
) -> None:
    if tensor is None:
        return
    if tensor.shape != shape:
        raise QmoeError(f"expected {name} of shape {list(shape)}, found {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise QmoeError(f"expected {name} of dtype {' or '.join(map(str, dtypes))}, found {tensor.dtype}")
    if tensor.device != device:
        raise QmoeError(f"{name} is on {tensor.device} but the weight is on {device}")


def check_routing(x: Tensor, top_k_index: Tensor, top_k_weights: Tensor, down: PackedWeight) -> None:
    """The inputs of a layer of experts."""
    device, tokens = down.device, x.shape[:1]
    check_tensor("x", x, (*tokens, down.shape[1]), device)
    routing = (*tokens, *top_k_index.shape[-1:])
    check_tensor("top_k_index", top_k_index, routing, device, INDEX_DTYPES)
    check_tensor("top_k_weights", top_k_weights, routing, device)


def check_transposable(weight: PackedWeight) -> tuple[int, int]:
    """For `x @ weight`: the width of the result, and that of x."""
    if weight.columns is not None or weight.spec.quantize_activations:
        cause = "reorders its inputs" if weight.columns is not None else "quantizes its inputs"
        raise QmoeError(f"transpose=False cannot be used with a weight that {cause}")
    return weight.shape[-1], weight.shape[-2]


def check_float_dtype(op: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise QmoeError(f"{op} gives float32, bfloat16 or float16, not {dtype}")
