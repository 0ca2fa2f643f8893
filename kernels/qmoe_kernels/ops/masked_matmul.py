"""`masked_matmul`: a batch of rows for each expert, of which only the first few exist."""

from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.activation import Activation, activation_from
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.checks import INDEX_DTYPES, check_tensor, check_weight
from qmoe_kernels.ops.library import define
from qmoe_kernels.ops.settings import Settings, applying, call_with, needs_gradient
from qmoe_kernels.packed import PackedWeight, Weight, as_packed, pack
from qmoe_kernels.protocol.backend import get_backend
from qmoe_kernels.protocol.groups import counted_rows
from qmoe_kernels.protocol.operands import Masked
from qmoe_kernels.protocol.options import Epilogue


def masked_matmul(
    x: Tensor,
    w: Weight,
    counts: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    expected_rows: int | None = None,
    out: Tensor | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """`x[e, :counts[e]] @ w[e].T + bias[e]`, for x [E, M, K] and w [E, N, K]. Padding may hold anything.

    An `activation` follows the bias, and halves N if it is gated. `expected_rows` is a guess at the mean
    count, by default M, which chooses the kernel. Rows past a count are zero; in a given `out` they are left
    as they are, which saves writing them. There is no gradient.
    """
    w = as_packed(w)
    check_weight("w", w, "ENK")
    experts, height, width = w.shape
    check_tensor("x", x, (experts, *x.shape[1:2], width), w.device)
    check_tensor("counts", counts, (experts,), w.device, INDEX_DTYPES)
    check_tensor("bias", bias, (experts, height), w.device)
    if x.ndim != 3:
        raise QmoeError(f"expected x of shape [E, M, K], found {list(x.shape)}")
    if needs_gradient(x, bias):
        raise QmoeError("masked_matmul has no gradient; use grouped_matmul, or torch.no_grad()")
    gated = activation is not None and activation.gated
    if gated and height % 2:
        raise QmoeError(f"a gated activation needs as many rows of up as of gate, but w has {height}")
    shape = experts, x.shape[1], height // (1 + gated)
    dtype = settings.get("out_dtype") or (x if out is None else out).dtype
    check_tensor("out", out, shape, w.device, (dtype,))
    as_pass = not isinstance(settings.get("epilogue"), Epilogue | None)
    if as_pass and out is not None:
        raise QmoeError("with `out`, the epilogue must be an Epilogue")
    result = x.new_zeros(shape, dtype=torch.float32 if as_pass else dtype) if out is None else out
    if w.columns is not None:
        x = F.pad(x, (1, 0)).gather(2, (w.columns.long() + 1)[:, None].expand(-1, x.shape[1], -1))

    def fill(*arguments: object) -> Tensor:
        _masked_matmul(result, *arguments)
        return result

    gate = ("", False, [1.0]) if activation is None else activation.arguments
    arguments = x, w.operands, w.key, counts, bias, expected_rows or x.shape[1], *gate
    return call_with(fill, arguments, settings, dtype, kept=lambda: counted_rows(counts, shape[1]))


def _kernel(
    out: Tensor,
    x: Tensor,
    operands: list[Tensor],
    key: str,
    counts: Tensor,
    bias: Tensor | None,
    expected_rows: int,
    function: str,
    gated: bool,
    constants: list[float],
    call: str,
) -> None:
    if not out.numel():
        return
    weight = PackedWeight.from_operands(operands, key)
    if not x.shape[2]:
        x, weight = F.pad(x, (0, 1)), pack(x.new_zeros(*weight.shape[:2], 1), weight.spec.backend)
    activation = activation_from(function, gated, *constants) if function else None
    with applying(call, x) as options:
        batches = Masked(x, counts, max(expected_rows, 1))
        get_backend(weight.spec.backend).masked_matmul(out, batches, weight, bias, activation, options)


_masked_matmul = define("masked_matmul", _kernel, lambda *_: None, mutates=("out",))
