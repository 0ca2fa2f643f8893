"""`grouped_matmul`: runs of rows, each times its own expert."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.backend import get_backend
from qmoe_kernels.ops.checks import INDEX_DTYPES, check_tensor, check_weight
from qmoe_kernels.ops.library import define
from qmoe_kernels.packed import PackedWeight, Weight, WeightSpec, as_packed
from qmoe_kernels.reference.ops import groups


def grouped_matmul(
    x: Tensor, w: Weight, offsets: Tensor, expert_ids: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Rows `offsets[z]:offsets[z + 1]` of x [M, K] times `w[expert_ids[z]].T`, for w [E, N, K].

    `expert_ids` defaults to every expert in turn; `bias` is [E, N]. Rows in no group, and groups whose id is
    -1, are zero. Gradients reach x and bias.
    """
    w = as_packed(w)
    check_weight("w", w, "ENK")
    experts, rows, width = w.shape
    if expert_ids is None:
        expert_ids = torch.arange(experts, device=w.device)
    check_tensor("x", x, (*x.shape[:1], width), w.device)
    check_tensor("expert_ids", expert_ids, (expert_ids.numel(),), w.device, INDEX_DTYPES)
    check_tensor("offsets", offsets, (expert_ids.numel() + 1,), w.device, INDEX_DTYPES)
    check_tensor("bias", bias, (experts, rows), w.device)
    if w.columns is not None:
        owners = _expert_of_rows(x.shape[0], offsets, expert_ids).clamp(0, experts - 1)
        x = F.pad(x, (1, 0)).gather(1, w.columns[owners].long() + 1)
    return _grouped_matmul(x, w.operands, w.key, offsets, expert_ids, bias)


def _expert_of_rows(rows: int, offsets: Tensor, expert_ids: Tensor) -> Tensor:
    positions = torch.arange(rows, device=offsets.device, dtype=offsets.dtype)
    return F.pad(expert_ids, (1, 1), value=-1)[torch.searchsorted(offsets, positions, right=True)]


def _kernel(
    x: Tensor, operands: list[Tensor], key: str, offsets: Tensor, expert_ids: Tensor, bias: Tensor | None
) -> Tensor:
    weight = PackedWeight.from_operands(operands, key)
    if 0 not in (*x.shape, *weight.shape, len(expert_ids)):
        return get_backend(weight.spec.backend).grouped_matmul(x, weight, offsets, expert_ids, bias)
    out = x.new_zeros(len(x), weight.shape[1])
    if bias is None:
        return out
    return out.add_(F.pad(bias, (0, 0, 0, 1))[_expert_of_rows(len(x), offsets, expert_ids)])


def _fake(x: Tensor, operands: list[Tensor], key: str, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], WeightSpec.decode(key).shape[1])


def _input_gradient_kernel(
    grad: Tensor, operands: list[Tensor], key: str, offsets: Tensor, expert_ids: Tensor
) -> Tensor:
    weight = PackedWeight.from_operands(operands, key)
    out = grad.new_zeros(len(grad), weight.shape[2])
    for rows, expert in groups(offsets, expert_ids, len(grad), weight.shape[0]):
        out[rows] = grad[rows] @ weight[expert].unpack().dequantize(grad.dtype)
    return out


def _input_gradient_fake(grad: Tensor, operands: list[Tensor], key: str, *_: Any) -> Tensor:
    return grad.new_empty(grad.shape[0], WeightSpec.decode(key).shape[2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, operands, ctx.key, offsets, expert_ids, bias = inputs
    ctx.bias_rows = bias.shape[0] if bias is not None and bias.requires_grad else None
    ctx.save_for_backward(offsets, expert_ids, *operands)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    offsets, expert_ids, *operands = ctx.saved_tensors
    bias_grad = None
    if ctx.bias_rows is not None:
        # Both spellings of "no expert" land in a spare last row.
        owners = _expert_of_rows(grad.shape[0], offsets, expert_ids) % (ctx.bias_rows + 1)
        bias_grad = grad.new_zeros(ctx.bias_rows + 1, grad.shape[1]).index_add(0, owners, grad)[:-1]
    x_grad = _input_gradient(grad, operands, ctx.key, offsets, expert_ids)
    return x_grad, [None] * len(operands), None, None, None, bias_grad


_grouped_matmul = define("grouped_matmul", _kernel, _fake)
_input_gradient = define("grouped_matmul_input_gradient", _input_gradient_kernel, _input_gradient_fake)
torch.library.register_autograd(_grouped_matmul, _backward, setup_context=_save)
