"""`masked_moe`: experts whose tokens have been sent to them already, as masked matmuls."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from qmoe_kernels.activation import SWIGLU, Activation
from qmoe_kernels.ops.masked_matmul import masked_matmul
from qmoe_kernels.ops.stages import working_dtypes
from qmoe_kernels.packed import PackedWeight


def masked_moe(
    out: Tensor,
    x: Tensor,
    counts: Tensor,
    expected_rows: int,
    gate_up: Sequence[PackedWeight],
    down: PackedWeight,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = SWIGLU,
) -> Tensor:
    """Write expert e's results for `x[e, :counts[e]]` to the same rows of `out`. Both are [E, M, H].

    Where gate and up have one format, nothing touches the rest of either.
    """
    multiply = functools.partial(masked_matmul, counts=counts, expected_rows=expected_rows)
    taken, given = working_dtypes(x.dtype, down, False)
    if len(gate_up) == 1:
        inner = x.new_empty((*x.shape[:2], down.shape[2]), dtype=taken)
        multiply(x, gate_up[0], bias=gate_up_bias, activation=activation, out=inner)
    else:
        parts = torch.cat([multiply(x, segment, out_dtype=given) for segment in gate_up], dim=2).float()
        inner = activation(parts if gate_up_bias is None else parts + gate_up_bias[:, None]).to(taken)
    return multiply(inner, down, bias=down_bias, out=out)
