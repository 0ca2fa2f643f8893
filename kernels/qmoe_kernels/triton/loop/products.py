"""Starting the main loop: its input, its output and its grid."""

from typing import Any

import torch
from torch import Tensor

from qmoe_kernels.packed import PackedWeight
from qmoe_kernels.triton.launching.launch import aligned, cdiv, launch
from qmoe_kernels.triton.layouts.operands import Operand
from qmoe_kernels.triton.loop import copies, inputs, steps
from qmoe_kernels.triton.loop.inputs import Input
from qmoe_kernels.triton.loop.kernel import Output, Plan, product


def run(
    plan: Plan,
    x: Input,
    w: Operand,
    out: Output,
    route: Any,
    slots: int,
    count: int,
    groups: int = 1,
    dependent: bool = True,
    splits: int = 1,
) -> None:
    blocks, copier = slots * cdiv(out.width, plan.columns), None
    if plan.persistent:
        # Two blocks of four warps share a processor.
        blocks = min(blocks, plan.target.processors * 8 // plan.warps)
        copier = copies.descriptor(w, out.width, plan)
    elif plan.is_masked:
        # More than fit at once, so that a processor that finishes early takes another.
        blocks = min(blocks, 8 * plan.target.processors)
    arguments = (x, w, copier, out, route, count, groups, slots, plan)
    options = {"num_warps": plan.warps, "num_stages": plan.stages}
    if plan.rows <= 16 and plan.step is steps.block_scaled and plan.target.capability // 10 == 12:
        # Left to itself, the assembler may spill to fit one more block on a processor.
        options["maxnreg"] = 255
    launch(product, (blocks, splits), out.data.device, *arguments, dependent=dependent, **options)


def output(
    like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None, bias: Tensor | None = None
) -> Output:
    return Output(like.new_empty(shape, dtype=dtype), shape[-1], None if bias is None else aligned(bias))


def read_input(
    x: Tensor,
    weight: PackedWeight,
    coded: bool,
    ids: Tensor | None = None,
    top_k: int = 1,
    shares: Tensor | None = None,
    counts: Tensor | None = None,
) -> Input:
    """x, quantized first if `coded`: then once for each of `ids`, if given, and only as far as `counts`."""
    spec = weight.spec
    source = inputs.float_input(x, weight.input_scale if spec.quantize_activations else None, shares)
    if not coded or spec.input_scheme is None:
        return source
    return Input(inputs.quantize(source, spec.input_scheme, x.shape[0] * top_k, ids, top_k, counts))


def most_slots(rows: int, groups: int, height: int) -> int:
    """How many tiles that many rows can need, however they fall into groups."""
    used = min(groups, rows)
    return used + (rows - used) // height
