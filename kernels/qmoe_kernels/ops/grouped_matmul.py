"""`grouped_matmul`: runs of rows, each times its own expert."""

from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.ops.checks import INDEX_DTYPES, check_tensor, check_weight
from qmoe_kernels.ops.library import define
from qmoe_kernels.ops.settings import Settings, applying, call_with, needs_gradient, read_call
from qmoe_kernels.packed import PackedWeight, Weight, WeightSpec, as_packed
from qmoe_kernels.protocol.backend import get_backend
from qmoe_kernels.protocol.groups import expert_of_rows


def grouped_matmul(
    x: Tensor,
    w: Weight,
    offsets: Tensor,
    expert_ids: Tensor | None = None,
    bias: Tensor | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """Rows `offsets[z]:offsets[z + 1]` of x [M, K] times `w[expert_ids[z]].T`, for w [E, N, K].

    `expert_ids` defaults to every expert in turn; `bias` is [E, N]. Rows in no group, and groups whose id is
    -1, are zero, whatever the epilogue. Gradients reach x and bias.
    """
    w = as_packed(w)
    check_weight("w", w, "ENK")
    experts, rows, width = w.shape
    groups = experts if expert_ids is None else expert_ids.numel()
    check_tensor("x", x, (*x.shape[:1], width), w.device)
    check_tensor("expert_ids", expert_ids, (groups,), w.device, INDEX_DTYPES)
    check_tensor("offsets", offsets, (groups + 1,), w.device, INDEX_DTYPES)
    check_tensor("bias", bias, (experts, rows), w.device)
    if w.columns is not None:
        owners = expert_of_rows(x.shape[0], offsets, expert_ids).clamp(0, experts - 1)
        x = F.pad(x, (1, 0)).gather(1, w.columns[owners].long() + 1)
    return call_with(
        _grouped_matmul,
        (x, w.operands, w.key, offsets, expert_ids, bias, False),
        settings,
        x.dtype,
        needs_gradient(x, bias),
        lambda: _owners(x, offsets, expert_ids, experts) < experts,
    )


def _owners(x: Tensor, offsets: Tensor, expert_ids: Tensor | None, experts: int) -> Tensor:
    """Each row's expert. Both spellings of "no expert" become `experts`."""
    return expert_of_rows(x.shape[0], offsets, expert_ids) % (experts + 1)


def _kernel(
    x: Tensor,
    operands: list[Tensor],
    key: str,
    offsets: Tensor,
    expert_ids: Tensor | None,
    bias: Tensor | None,
    transposed: bool,
    call: str,
) -> Tensor:
    weight = PackedWeight.from_operands(operands, key)
    with applying(call, x) as options:
        if 0 not in (*x.shape, *weight.shape, len(offsets) - 1):
            backend = get_backend(weight.spec.backend)
            return backend.grouped_matmul(x, weight, offsets, expert_ids, bias, options, transposed)
        out = x.new_zeros(len(x), weight.shape[1 + transposed], dtype=torch.float32)
        owners = _owners(x, offsets, expert_ids, weight.shape[0])
        if bias is not None:
            out += F.pad(bias, (0, 0, 0, 1))[owners]
        return options.finish(out, x.dtype).masked_fill((owners == weight.shape[0])[:, None], 0)


def _fake(x: Tensor, operands: list[Tensor], key: str, *rest: Any) -> Tensor:
    transposed, dtype = rest[3], read_call(rest[4])[0].dtype
    return x.new_empty(x.shape[0], WeightSpec.decode(key).shape[1 + transposed], dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, operands, ctx.key, offsets, expert_ids, bias, ctx.transposed, *_ = inputs
    ctx.dtype, ctx.bias_rows = x.dtype, bias.shape[0] if bias is not None and bias.requires_grad else None
    ctx.save_for_backward(offsets, expert_ids, *operands)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    offsets, expert_ids, *operands = ctx.saved_tensors
    bias_grad = None
    if ctx.bias_rows is not None:
        owners = _owners(grad, offsets, expert_ids, ctx.bias_rows)
        bias_grad = grad.new_zeros(ctx.bias_rows + 1, grad.shape[1]).index_add(0, owners, grad)[:-1]
    arguments = (grad, operands, ctx.key, offsets, expert_ids, None, not ctx.transposed)
    x_grad = call_with(_grouped_matmul, arguments, {}, ctx.dtype)
    return x_grad, [None] * len(operands), None, None, None, bias_grad, None, None


_grouped_matmul = define("grouped_matmul", _kernel, _fake)
torch.library.register_autograd(_grouped_matmul, _backward, setup_context=_save)
