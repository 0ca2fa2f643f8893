"""`matmul`: activations times one weight."""

from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.checks import check_tensor, check_transposable
from qmoe_kernels.ops.gather_matmul import gather_matmul
from qmoe_kernels.ops.library import define
from qmoe_kernels.ops.settings import COARSE, Settings, applying, call_with, needs_gradient, read_call
from qmoe_kernels.packed import PackedWeight, Weight, WeightSpec, as_packed
from qmoe_kernels.protocol.backend import get_backend, plain_backend
from qmoe_kernels.protocol.options import DEFAULTS


def matmul(
    x: Tensor,
    w: Weight,
    bias: Tensor | None = None,
    *,
    transpose: bool = True,
    coarse: bool = False,
    **settings: Unpack[Settings],
) -> Tensor:
    """`x @ w.T + bias` for x [..., K] and w [N, K], or `x @ w + bias` for x [..., N] if not `transpose`.

    A weight with leading axes broadcasts against x [..., M, K], and takes no bias. The result has the dtype
    of x. Gradients reach x and bias. With `coarse`, a plain `x @ w.T` may round x as `fused_moe` does.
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
    differentiable = needs_gradient(x, bias)
    if not (settings or differentiable) and (backend := plain_backend(w, x)):
        if coarse and transpose:
            return backend.project_coarsely(x, w, bias)
        return backend.matmul(x, w, bias, DEFAULTS, not transpose)
    flat = x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x[None]
    arguments = flat, w.operands, w.key, bias, not transpose
    if settings or differentiable:
        op = _differentiable if differentiable else _matmul
        out = call_with(op, arguments, settings, x.dtype, differentiable)
    else:
        out = _matmul(*arguments, COARSE if coarse and transpose else "")
    return out if x.ndim == 2 else out.view(*x.shape[:-1], rows)


def _kernel(
    x: Tensor, operands: list[Tensor], key: str, bias: Tensor | None, transposed: bool, call: str
) -> Tensor:
    weight = PackedWeight.from_operands(operands, key)
    backend, empty = get_backend(weight.spec.backend), not x.numel() or 0 in weight.shape
    if call == COARSE and not empty:
        return backend.project_coarsely(x, weight, bias)
    if not call and not empty:
        return backend.matmul(x, weight, bias, DEFAULTS, transposed)
    with applying(call, x) as options:
        if empty:
            out = x.new_zeros(len(x), weight.shape[transposed], dtype=torch.float32)
            return options.finish(out if bias is None else out + bias, x.dtype)
        return backend.matmul(x, weight, bias, options, transposed)


def _fake(
    x: Tensor, operands: list[Tensor], key: str, bias: Tensor | None, transposed: bool, call: str
) -> Tensor:
    return x.new_empty(x.shape[0], WeightSpec.decode(key).shape[transposed], dtype=read_call(call)[0].dtype)


_matmul = define("matmul", _kernel, _fake)


class _Differentiable(torch.autograd.Function):
    """Kept apart from the op, where a gradient would cost time on every call that serving makes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, call: tuple[Any, ...], *operands: Tensor) -> Tensor:
        ctx.key, ctx.transposed, *options = call
        ctx.dtype, ctx.has_bias = x.dtype, bias is not None
        ctx.save_for_backward(*operands)
        return _matmul(x, list(operands), ctx.key, bias, ctx.transposed, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        operands = list(ctx.saved_tensors)  # Activation checkpointing gives them only once.
        op = _differentiable if needs_gradient(grad) else _matmul
        x_grad = call_with(op, (grad, operands, ctx.key, None, not ctx.transposed), {}, ctx.dtype)
        return x_grad, grad.sum(0) if ctx.has_bias else None, None, *[None] * len(operands)


def _differentiable(x: Tensor, operands: list[Tensor], key: str, bias: Tensor | None, *rest: Any) -> Tensor:
    return _Differentiable.apply(x, bias, (key, *rest), *operands)
