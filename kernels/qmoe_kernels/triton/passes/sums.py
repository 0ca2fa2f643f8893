"""The pass that finishes a result: it adds up experts or splits of K, or scales a vendor's sums."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qmoe_kernels.protocol.options import DEFAULTS, CallOptions
from qmoe_kernels.triton.launching.launch import aligned, cdiv, launch, target_of
from qmoe_kernels.triton.loop.kernel import Output
from qmoe_kernels.triton.loop.plans import compiled_epilogue
from qmoe_kernels.triton.primitives.intrinsics import await_inputs, convert
from qmoe_kernels.triton.primitives.numbers import Numbers, load_checked, load_floats, load_integers, numbers

_COLUMNS_FOR_A_WARP = 256


class Weighting(NamedTuple):
    """A share for each part, and a scale for each column. A part whose id names no matrix is left out."""

    shares: Numbers | None = None
    scales: Tensor | None = None
    ids: Numbers | None = None
    matrices: int = 0


_UNWEIGHTED = Weighting()


@triton.jit(debug=True)
def _add_up(
    parts: tl.tensor,
    out: tl.tuple,
    by: tl.tuple,
    COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    """Row r is the sum of rows `r * COUNT` onward of `parts`, always in the same order.

    Parts that went to no matrix were never written, and are never read.
    """
    await_inputs(TARGET)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < out.width
    total = tl.full((COLUMNS,), 0.0, tl.float32)
    for index in tl.static_range(COUNT):
        part, routed = row * COUNT + index, True
        if by.ids is not None:
            matrix = load_integers(by.ids, part, True)
            routed = (matrix >= 0) & (matrix < by.matrices)
        values = convert(tl.load(parts + part * out.width + columns, inside & routed, 0.0), tl.float32)
        total += values if by.shares is None else values * load_floats(by.shares, part, routed)
    if by.ids is not None:
        each = tl.arange(0, triton.next_power_of_2(COUNT))
        load_checked(
            by.ids, row * COUNT + each, each < COUNT, -1, by.matrices, "an expert id is out of range"
        )
    if by.scales is not None:
        total *= tl.load(by.scales + columns, inside, 0.0)
    if out.bias is not None:
        total += convert(tl.load(out.bias + columns, inside, 0.0), tl.float32)
    if EPILOGUE is not None:
        total = EPILOGUE(total, row.to(tl.int32), columns)
    tl.store(out.data + row * out.width + columns, convert(total, out.data.dtype.element_ty), inside)


def add_up(
    parts: Tensor, out: Output, options: CallOptions = DEFAULTS, by: Weighting = _UNWEIGHTED, warps: int = 4
) -> Tensor:
    """parts [rows, count, width] -> `out`. Blocks of one warp spread a few rows over more of the device."""
    (rows, count, width), device, columns = parts.shape, parts.device, _COLUMNS_FOR_A_WARP * warps
    launch(
        _add_up,
        (rows, cdiv(width, columns)),
        device,
        *(parts, out, by, count, columns, compiled_epilogue(options.epilogue), target_of(device)),
        num_warps=warps,
        dependent=options.dependent_launch,
        sanitize_overflow=False,
    )
    return out.data


def rescale(
    sums: Tensor, rows: Tensor | None, columns: Tensor | None, bias: Tensor | None, options: CallOptions
) -> Tensor:
    """Scale the rows and columns of `sums`, add the bias and run the epilogue, in place."""
    if rows is None and columns is None and bias is None and options.epilogue is None:
        return sums
    out = Output(sums, sums.shape[1], None if bias is None else aligned(bias))
    return add_up(sums[:, None], out, options, Weighting(numbers(rows), columns))
