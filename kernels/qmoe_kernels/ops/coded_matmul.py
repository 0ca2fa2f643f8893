"""`batched_matmul` and `block_scaled_matmul`: both operands are quantized. They have no gradients."""

from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor

from qmoe_kernels.backends import default_backend
from qmoe_kernels.compat import is_unobserved
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.checks import check_tensor
from qmoe_kernels.ops.library import define
from qmoe_kernels.ops.settings import Settings, applying, call_with, read_call
from qmoe_kernels.protocol.backend import get_backend
from qmoe_kernels.protocol.operands import BLOCK_SCALED, FP8_GROUP, INPUT_SCHEMES, Coded
from qmoe_kernels.scale_layout import tiled_shape
from qmoe_kernels.schemes import FP8_BLOCK, Element, ScaleCode, Scheme
from qmoe_kernels.tensor import QuantizedTensor

_CODE_DTYPES = {Element.E4M3: torch.float8_e4m3fn, Element.E2M1: torch.float4_e2m1fn_x2}
_FP8_GROUP_NAME = FP8_GROUP.name
_BLOCK_SCALED = {scheme.name: scheme for scheme in BLOCK_SCALED}
_SCALE_DTYPES = {ScaleCode.E4M3: torch.float8_e4m3fn, ScaleCode.E8M0: torch.float8_e8m0fnu}


def batched_matmul(
    a: Tensor | QuantizedTensor, b: QuantizedTensor, *, transpose_b: bool = True, **settings: Unpack[Settings]
) -> Tensor:
    """`a @ b.mT` for a [B, M, K] and b [B, N, K], or `a @ b` for b [B, K, N] if not `transpose_b`.

    b is `fp8-block`. a is FP8 with a scale for each 128 of a row, or floats, which are quantized so. The
    result has the dtype of those floats, or else bfloat16.
    """
    right = _fp8_operand("b", b, FP8_BLOCK)
    if not transpose_b:
        right = Coded(right.codes.mT, None if right.scales is None else right.scales.mT)
    batches, _, width = right.codes.shape
    if len(a.shape) != 3 or (a.shape[0], a.shape[2]) != (batches, width):
        raise QmoeError(f"expected a of shape [{batches}, M, {width}], found {list(a.shape)}")
    if a.device != b.device:
        raise QmoeError(f"a is on {a.device} but b is on {b.device}")
    if isinstance(a, Tensor):
        check_tensor("a", a, a.shape, b.device)
        left, dtype = Coded(a.detach() if a.requires_grad else a, None), a.dtype
    else:
        left, dtype = _fp8_operand("a", a, FP8_GROUP), torch.bfloat16
    return call_with(
        _op_for(left.codes), (*left, right.codes, right.scales, _FP8_GROUP_NAME), settings, dtype
    )


def _fp8_operand(name: str, operand: QuantizedTensor, scheme: Scheme) -> Coded:
    found = operand.scheme if isinstance(operand, QuantizedTensor) else type(operand).__name__
    if found != scheme or len(operand.shape) != 3:
        raise QmoeError(
            f"expected {name} to be a QuantizedTensor of scheme {scheme} and rank 3, found {found} "
            f"{list(operand.shape)}; `matmul` takes batches of any weight"
        )
    if operand.columns is not None or operand.row_scale is not None:
        raise QmoeError(f"{name} has reordered columns or row scales, which only `matmul` takes")
    return Coded.of(operand)


def block_scaled_matmul(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    scheme: Scheme | str,
    *,
    tensor_scale: Tensor | float | None = None,
    transpose_a: bool = False,
    transpose_b: bool = True,
    **settings: Unpack[Settings],
) -> Tensor:
    """`a @ b.T * tensor_scale` in `nvfp4`, `mxfp8` or `mxfp4`, as bfloat16 [M, N].

    a and b are codes, [M, bytes] and [N, bytes]. With `transpose_a`, a is [bytes, M]; without `transpose_b`,
    b is [bytes, N]. Either way, nibbles pair along K, and the scales are those of [M, K] and [N, K] in the 5D
    layout. `tensor_scale` is one number, or one for each of the M rows.
    """
    if (name := scheme if isinstance(scheme, str) else scheme.name) not in _BLOCK_SCALED:
        raise QmoeError(f"block_scaled_matmul takes {', '.join(_BLOCK_SCALED)}, not {name}")
    scheme, device = _BLOCK_SCALED[name], b.device
    if a.ndim != 2 or b.ndim != 2:
        raise QmoeError(f"expected two matrices, found shapes {list(a.shape)} and {list(b.shape)}")
    rows, size = a.shape[::-1] if transpose_a else a.shape
    left = _block_operand("a", a, a_scales, transpose_a, size, scheme, device)
    right = _block_operand("b", b, b_scales, not transpose_b, size, scheme, device)
    if isinstance(tensor_scale, Tensor):
        tensor_scale = tensor_scale.flatten().expand(rows) if tensor_scale.numel() == 1 else tensor_scale
        check_tensor("tensor_scale", tensor_scale, (rows,), b.device)
        tensor_scale = tensor_scale.float()
    elif tensor_scale is not None:
        tensor_scale = torch.full((rows,), tensor_scale, dtype=torch.float32, device=b.device)
    return call_with(_op_for(a), (*left, tensor_scale, *right, name), settings, torch.bfloat16)


def _block_operand(
    name: str, codes: Tensor, scales: Tensor, flipped: bool, size: int, scheme: Scheme, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Codes [rows, size] and their scales, as bytes."""
    rows = codes.shape[1 if flipped else 0]
    shape = (size, rows) if flipped else (rows, size)
    check_tensor(name, codes, shape, device, (torch.uint8, _CODE_DTYPES[scheme.element]))
    tiled = tiled_shape(rows, (size * 8 // scheme.bits + scheme.block_k - 1) // scheme.block_k)
    check_tensor(f"{name}_scales", scales, tiled, device, (torch.uint8, _SCALE_DTYPES[scheme.scale_code]))
    codes = _as_bytes(codes)
    return codes.T if flipped else codes, _as_bytes(scales)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.uint8 else tensor.view(torch.uint8)


def _op_for(a: Tensor) -> Callable[..., Tensor]:
    """On the CPU, the op around a small product costs a tenth of its time."""
    return _kernel if is_unobserved(a) and a.is_cpu else _coded_matmul


def _kernel(
    a: Tensor,
    a_scales: Tensor | None,
    row_scale: Tensor | None,
    b: Tensor,
    b_scales: Tensor,
    name: str,
    call: str,
) -> Tensor:
    """Without scales, a is floats, which are quantized first."""
    scheme, backend = INPUT_SCHEMES[name], get_backend(default_backend(a.device))
    with applying(call, a) as options:
        if not a.numel() or not b.numel():
            zeros = _fake(a, a_scales, row_scale, b, b_scales, name, call).zero_()
            return options.finish(zeros, torch.bfloat16)
        left, width = Coded(a, a_scales, row_scale), a.shape[-1] * 8 // scheme.bits
        if a_scales is None:
            codes, scales, _ = backend.quantize_activations(a.flatten(0, 1), scheme, None)
            assert scales is not None
            left = Coded(*(part.contiguous().view(*a.shape[:2], -1) for part in (codes, scales)))
        schemes = scheme, FP8_BLOCK if scheme is FP8_GROUP else scheme
        return backend.coded_matmul(left, Coded(b, b_scales), schemes, width, options)


def _fake(a: Tensor, *rest: Any) -> Tensor:
    *_, b, _, _, call = rest
    return a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=read_call(call)[0].dtype)


_coded_matmul = define("coded_matmul", _kernel, _fake)
