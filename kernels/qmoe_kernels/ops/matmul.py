"""`matmul`: activations times one weight."""

from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.backend import get_backend, get_library
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.checks import check_tensor, check_transposable
from qmoe_kernels.ops.gather_matmul import gather_matmul
from qmoe_kernels.ops.library import define
from qmoe_kernels.ops.settings import Settings, applying, call_with, needs_gradient
from qmoe_kernels.packed import PackedWeight, Weight, WeightSpec, as_packed


def matmul(
    x: Tensor, w: Weight, bias: Tensor | None = None, *, transpose: bool = True, **settings: Unpack[Settings]
) -> Tensor:
    """`x @ w.T + bias` for x [..., K] and w [N, K], or `x @ w + bias` for x [..., N] if not `transpose`.

    A weight with leading axes broadcasts against x [..., M, K], and takes no bias. The result has the dtype
    of x. Gradients reach x and bias.
    """
    w = as_packed(w)
    if len(w.shape) > 2:
        if bias is not None:
            raise QmoeError(f"a bias needs w of shape [N, K], found {list(w.shape)}")
        if x.ndim == 1:
            return gather_matmul(x[None], w, transpose=transpose, **settings).squeeze(-2)
        return gather_matmul(x, w, transpose=transpose, **settings)
    rows, width = w.shape if transpose else check_transposable(w)
    device = w.device
    check_tensor("x", x, (*x.shape[:-1], width), device)
    check_tensor("bias", bias, (rows,), device)
    if w.columns is not None:
        x = F.pad(x, (0, 1))[..., w.columns]
    flat = x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x[None]
    differentiable = needs_gradient(x, bias)
    if transpose and not settings and not differentiable:
        out = _matmul(flat, w.operands, w.key, bias)
    else:
        out = call_with(
            _general, (flat, w.operands, w.key, bias, not transpose), settings, x.dtype, differentiable
        )
    return out if x.ndim == 2 else out.view(*x.shape[:-1], rows)


def _bias_alone(x: Tensor, width: int, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = x.new_zeros(len(x), width, dtype=dtype)
    return out if bias is None else out.add_(bias)


def _kernel(x: Tensor, operands: list[Tensor], key: str, bias: Tensor | None) -> Tensor:
    """What serving calls. It has no settings and no gradient, since both cost time on every call."""
    weight = PackedWeight.from_operands(operands, key)
    if 0 in (*x.shape, *weight.shape):
        return _bias_alone(x, weight.shape[0], bias, x.dtype)
    return get_backend(weight.spec.backend).matmul(x, weight, bias)


def _fake(x: Tensor, operands: list[Tensor], key: str, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], WeightSpec.decode(key).shape[0])


def _general_kernel(
    x: Tensor,
    operands: list[Tensor],
    key: str,
    bias: Tensor | None,
    transposed: bool,
    dtype: torch.dtype,
    epilogue: int,
    dependent_launch: bool,
    label: str,
) -> Tensor:
    weight = PackedWeight.from_operands(operands, key)
    with applying(x, dtype, epilogue, dependent_launch, label) as options:
        if 0 in (*x.shape, *weight.shape):
            return options.finish(_bias_alone(x, weight.shape[transposed], bias, torch.float32), dtype)
        return get_library(weight.spec.backend).matmul(x, weight, bias, options, transposed)


def _general_fake(
    x: Tensor,
    operands: list[Tensor],
    key: str,
    bias: Tensor | None,
    transposed: bool,
    dtype: torch.dtype,
    *_: Any,
) -> Tensor:
    return x.new_empty(x.shape[0], WeightSpec.decode(key).shape[transposed], dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, operands, ctx.key, bias, ctx.transposed, *_ = inputs
    ctx.dtype, ctx.has_bias = x.dtype, bias is not None
    ctx.save_for_backward(*operands)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    operands = list(ctx.saved_tensors)
    x_grad = call_with(_general, (grad, operands, ctx.key, None, not ctx.transposed), {}, ctx.dtype)
    return x_grad, [None] * len(operands), None, grad.sum(0) if ctx.has_bias else None, *[None] * 5


_matmul = define("matmul", _kernel, _fake)
_general = define("general_matmul", _general_kernel, _general_fake)
torch.library.register_autograd(_general, _backward, setup_context=_save)
