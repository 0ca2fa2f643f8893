"""A layer of experts with a fused backward pass, on a back end that has one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qmoe_kernels.ops.settings import needs_gradient
from qmoe_kernels.protocol.backend import get_backend
from qmoe_kernels.protocol.operands import Experts

Stages = Callable[[Tensor, Tensor], Tensor]
"""The same layer stage by stage, as a function of x and the router's weights."""


def has_fused_gradient(x: Tensor, top_k_index: Tensor, layer: Experts) -> bool:
    """Its kernels are no torch ops, so whatever traces gets the stages. So do biases that train."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and not x.is_meta
        and top_k_index.numel() > 0
        and 0 not in layer.down.shape
        and not needs_gradient(layer.gate_up_bias, layer.down_bias)
        and get_backend(layer.down.spec.backend).fuses_gradient(layer)
    )


class FusedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shares: Tensor, index: Tensor, layer: Experts, stages: Stages) -> Tensor:
        out, projected = get_backend(layer.down.spec.backend).fused_moe_forward(x, layer, index, shares)
        ctx.layer, ctx.stages = layer, stages
        ctx.save_for_backward(x, shares, index, projected)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, shares, index, projected), layer = ctx.saved_tensors, ctx.layer
        if not torch.is_grad_enabled():
            backend = get_backend(layer.down.spec.backend)
            return *backend.fused_moe_backward(grad, layer, index, shares, projected), None, None, None
        # The gradient is to have gradients of its own. Views keep the router's use of x out of them.
        inputs = [part.view_as(part) for part in (x, shares)]
        wanted = [part for part in inputs if part.requires_grad]
        found = iter(torch.autograd.grad(ctx.stages(*inputs), wanted, grad, create_graph=True))
        return *(next(found) if part.requires_grad else None for part in inputs), None, None, None
