"""`gather_matmul`: chosen batches of activations, each times a chosen matrix."""

import math
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.checks import INDEX_DTYPES, check_tensor, check_transposable
from qmoe_kernels.ops.library import define
from qmoe_kernels.ops.settings import Settings, applying, call_with, needs_gradient, read_call
from qmoe_kernels.packed import PackedWeight, Weight, WeightSpec, as_packed
from qmoe_kernels.protocol.backend import get_backend


def gather_matmul(
    x: Tensor,
    w: Weight,
    lhs_indices: Tensor | None = None,
    rhs_indices: Tensor | None = None,
    *,
    transpose: bool = True,
    **settings: Unpack[Settings],
) -> Tensor:
    """`x[lhs_indices] @ w[rhs_indices].T` for x [..., M, K] and w [..., N, K], as [*indices, M, N].

    Each index counts through all of its operand's leading axes, and defaults to those axes as they are. The
    two broadcast against each other. An index of -1 gives zeros. `transpose` is as for `matmul`. Gradients
    reach x.
    """
    w = as_packed(w)
    if x.ndim < 2:
        raise QmoeError(f"expected x of shape [..., M, K], found {list(x.shape)}")
    height, width = w.shape[-2:] if transpose else check_transposable(w)
    check_tensor("x", x, (*x.shape[:-1], width), w.device)
    left = _indices("lhs_indices", lhs_indices, x.shape[:-2], w.device)
    right = _indices("rhs_indices", rhs_indices, w.shape[:-2], w.device)
    if any(a != b and a != 1 and b != 1 for a, b in zip(left.shape[::-1], right.shape[::-1], strict=False)):
        raise QmoeError(f"batches of shape {list(left.shape)} and {list(right.shape)} do not broadcast")
    left, right = torch.broadcast_tensors(left, right)
    shape, matrices = (*left.shape, x.shape[-2], height), math.prod(w.shape[:-2])
    x, left, right = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]), left.flatten(), right.flatten()
    if w.columns is not None:
        order = w.columns.reshape(matrices, 1, -1)[right.clamp(0, matrices - 1)].long() + 1
        x = F.pad(x[left], (1, 0)).gather(2, order.expand(-1, x.shape[1], -1))
        left = torch.where(left < 0, -1, torch.arange(left.shape[0], device=x.device))
    return call_with(
        _gather_matmul,
        (x, w.operands, w.key, left, right, not transpose),
        settings,
        x.dtype,
        needs_gradient(x),
        lambda: _found(left, right, matrices),
    ).view(shape)


def _indices(name: str, given: Tensor | None, lead: tuple[int, ...], device: torch.device) -> Tensor:
    if given is None:
        return torch.arange(math.prod(lead), device=device).view(lead)
    check_tensor(name, given, given.shape, device, INDEX_DTYPES)
    return given


def _found(left: Tensor, right: Tensor, matrices: int) -> Tensor:
    return ((left >= 0) & (right >= 0) & (right < matrices))[:, None]


def _kernel(
    x: Tensor, operands: list[Tensor], key: str, left: Tensor, right: Tensor, transposed: bool, call: str
) -> Tensor:
    weight = PackedWeight.from_operands(operands, key).flatten()
    with applying(call, x) as options:
        if 0 not in (*x.shape, *weight.shape, len(left)):
            return get_backend(weight.spec.backend).gather_matmul(x, weight, left, right, options, transposed)
        out = _fake(x, operands, key, left, right, transposed, call).zero_()
        return options.finish(out, x.dtype).masked_fill(~_found(left, right, weight.shape[0])[..., None], 0)


def _fake(
    x: Tensor, operands: list[Tensor], key: str, left: Tensor, right: Tensor, transposed: bool, call: str
) -> Tensor:
    width = WeightSpec.decode(key).shape[transposed - 2]
    return x.new_empty(left.shape[0], x.shape[1], width, dtype=read_call(call)[0].dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, operands, ctx.key, left, right, ctx.transposed, *_ = inputs
    ctx.dtype, ctx.shape = x.dtype, x.shape
    ctx.save_for_backward(left, right, *operands)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    left, right, *operands = ctx.saved_tensors
    own = torch.where(left < 0, -1, torch.arange(left.shape[0], device=left.device))
    parts = call_with(
        _gather_matmul, (grad, operands, ctx.key, own, right, not ctx.transposed), {}, torch.float32
    )
    x_grad = parts.new_zeros(ctx.shape).index_add(0, left.clamp(min=0), parts).to(ctx.dtype)
    return x_grad, [None] * len(operands), *[None] * 5


_gather_matmul = define("gather_matmul", _kernel, _fake)
torch.library.register_autograd(_gather_matmul, _backward, setup_context=_save)
