"""`matmul`: activations times one transposed weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.backend import get_backend
from qmoe_kernels.ops.checks import check_tensor, check_weight
from qmoe_kernels.ops.library import define
from qmoe_kernels.packed import PackedWeight, Weight, WeightSpec, as_packed


def matmul(x: Tensor, w: Weight, bias: Tensor | None = None) -> Tensor:
    """`x @ w.T + bias` for x [..., K] and w [N, K], in the dtype of x. Gradients reach x and bias."""
    w = as_packed(w)
    check_weight("w", w, "NK")
    rows, width = w.shape
    check_tensor("x", x, (*x.shape[:-1], width), w.device)
    check_tensor("bias", bias, (rows,), w.device)
    if w.columns is not None:
        x = F.pad(x, (0, 1))[..., w.columns]
    if x.ndim == 2:
        return _matmul(x, w.operands, w.key, bias)
    flat = x.flatten(0, -2) if x.ndim > 1 else x[None]
    return _matmul(flat, w.operands, w.key, bias).view(*x.shape[:-1], rows)


def _kernel(x: Tensor, operands: list[Tensor], key: str, bias: Tensor | None) -> Tensor:
    weight = PackedWeight.from_operands(operands, key)
    if 0 in (*x.shape, *weight.shape):
        out = x.new_zeros(len(x), weight.shape[0])
        return out if bias is None else out.add_(bias)
    return get_backend(weight.spec.backend).matmul(x, weight, bias)


def _fake(x: Tensor, operands: list[Tensor], key: str, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], WeightSpec.decode(key).shape[0])


def _input_gradient_kernel(grad: Tensor, operands: list[Tensor], key: str) -> Tensor:
    return grad @ PackedWeight.from_operands(operands, key).unpack().dequantize(grad.dtype)


def _input_gradient_fake(grad: Tensor, operands: list[Tensor], key: str) -> Tensor:
    return grad.new_empty(grad.shape[0], WeightSpec.decode(key).shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, operands, ctx.key, bias = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(*operands)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    operands = list(ctx.saved_tensors)
    bias_grad = grad.sum(0) if ctx.has_bias else None
    return _input_gradient(grad, operands, ctx.key), [None] * len(operands), None, bias_grad


_matmul = define("matmul", _kernel, _fake)
_input_gradient = define("matmul_input_gradient", _input_gradient_kernel, _input_gradient_fake)
torch.library.register_autograd(_matmul, _backward, setup_context=_save)
