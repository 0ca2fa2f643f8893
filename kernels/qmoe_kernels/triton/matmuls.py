"""The matmuls: each picks a scheduler and starts the main loop."""

from typing import Any

import torch
import triton
from torch import Tensor

from qmoe_kernels.groups import expert_of_rows
from qmoe_kernels.options import DEFAULTS, Epilogue, Options
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.triton import inputs, schedulers, vendor
from qmoe_kernels.triton.inputs import Input, float_input
from qmoe_kernels.triton.kernel import Output, Plan, combine, product
from qmoe_kernels.triton.launch import aligned, launch, target_of
from qmoe_kernels.triton.layout import operand
from qmoe_kernels.triton.numbers import numbers
from qmoe_kernels.triton.operands import Operand
from qmoe_kernels.triton.plans import Tiling, choose_tiling, compiled_epilogue, make_plan, split_tiling
from qmoe_kernels.triton.target import Target

_SUM_COLUMNS = 1024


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
) -> None:
    grid = (slots * triton.cdiv(out.width, plan.columns), plan.splits)
    arguments = (x, w, out, route, count, groups, plan)
    launch(
        product,
        grid,
        out.values.device,
        *arguments,
        dependent=dependent,
        num_warps=plan.warps,
        num_stages=plan.stages,
    )


def add_up(
    parts: Tensor,
    out: Output,
    epilogue: Epilogue | None = None,
    dependent: bool = True,
    routing: tuple[Tensor | None, Tensor | None, int] = (None, None, 0),
) -> None:
    """parts [rows, count, width] -> `out`. `routing` is the parts' ids and shares, and the number of experts."""
    (rows, count, width), (ids, shares, experts) = parts.shape, routing
    launch(
        combine,
        (rows, triton.cdiv(width, _SUM_COLUMNS)),
        parts.device,
        *(parts, out, numbers(ids), numbers(shares), experts),
        *(count, _SUM_COLUMNS, compiled_epilogue(epilogue), target_of(parts.device)),
        dependent=dependent,
        sanitize_overflow=False,
    )


def output(
    like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None, bias: Tensor | None = None
) -> Output:
    return Output(like.new_empty(shape, dtype=dtype), shape[-1], None if bias is None else aligned(bias))


def read_input(
    x: Tensor,
    weight: PackedWeight,
    tiling: Tiling,
    ids: Tensor | None = None,
    top_k: int = 1,
    shares: Tensor | None = None,
) -> Input:
    """x, quantized first if the tiling says so: then once for each of `ids`, if those are given."""
    spec = weight.spec
    source = float_input(x, weight.input_scale if spec.quantize_input else None, shares)
    if not tiling.coded or spec.input_scheme is None:
        return source
    return Input(inputs.quantize(source, spec.input_scheme, len(x) * top_k, ids, top_k))


def dense_tiling(
    spec: WeightSpec, dtype: torch.dtype, target: Target, rows: int, transposed: bool = False
) -> Tiling:
    return split_tiling(choose_tiling(spec, dtype, target, rows, 1, transposed), spec, target, transposed)


def run_dense(
    x: Input,
    w: Operand,
    spec: WeightSpec,
    dtype: torch.dtype,
    tiling: Tiling,
    out: Output,
    options: Options,
    transposed: bool = False,
) -> Tensor:
    rows, whole = len(out.values), tiling.splits == 1
    target, epilogue = target_of(out.values.device), options.epilogue if whole else None
    plan = make_plan(spec, dtype, target, tiling, schedulers.dense, transposed, None, epilogue)
    parts = out if whole else output(out.values, (rows, tiling.splits, out.width), torch.float32)
    run(plan, x, w, parts, None, triton.cdiv(rows, plan.rows), rows, dependent=options.dependent_launch)
    if not whole:
        add_up(parts.values, out, options.epilogue, options.dependent_launch)
    return out.values


def matmul(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    options: Options = DEFAULTS,
    transposed: bool = False,
) -> Tensor:
    """`x @ weight.T + bias`, or `x @ weight + bias` if `transposed`."""
    spec = weight.spec
    if vendor.suits_floats(x, spec, options):
        return vendor.matmul(x, weight.tensors[0], bias, transposed)
    tiling = dense_tiling(spec, x.dtype, target_of(x.device), len(x), transposed)
    out = output(x, (len(x), spec.shape[1 if transposed else 0]), options.dtype, bias)
    source = float_input(x) if transposed else read_input(x, weight, tiling)
    return run_dense(source, operand(weight), spec, x.dtype, tiling, out, options, transposed)


def routed_tiling(
    spec: WeightSpec, dtype: torch.dtype, target: Target, rows: int, groups: int, transposed: bool = False
) -> Tiling:
    """Groups are uneven, so a tile has room for a quarter more than the mean."""
    return choose_tiling(
        spec, dtype, target, triton.cdiv(5 * rows, 4 * groups), min(groups, rows), transposed
    )


def most_slots(rows: int, groups: int, height: int) -> int:
    """How many tiles that many rows can need, however they fall into groups."""
    used = min(groups, rows)
    return used + (rows - used) // height


def grouped_matmul(
    x: Tensor,
    weight: PackedWeight,
    offsets: Tensor,
    expert_ids: Tensor | None,
    bias: Tensor | None,
    options: Options = DEFAULTS,
    transposed: bool = False,
) -> Tensor:
    spec, rows, groups, target = weight.spec, len(x), len(offsets) - 1, target_of(x.device)
    if expert_ids is None and not transposed and vendor.suits_groups(x, spec, bias, options, target):
        return vendor.grouped_matmul(x, weight.tensors[0], offsets, options)
    tiling = routed_tiling(spec, x.dtype, target, rows, groups, transposed)
    plan = make_plan(spec, x.dtype, target, tiling, schedulers.grouped, transposed, None, options.epilogue)
    owners = expert_of_rows(rows, offsets, expert_ids) if tiling.coded and spec.has_input_scale else None
    source = float_input(x) if transposed else read_input(x, weight, tiling, owners)
    out = output(x, (rows, spec.shape[2 if transposed else 1]), options.dtype, bias)
    route = schedulers.Groups(numbers(offsets), numbers(expert_ids), spec.shape[0])
    slots = most_slots(rows, groups + 2, plan.rows)
    run(plan, source, operand(weight), out, route, slots, rows, groups, options.dependent_launch)
    return out.values


def gather_matmul(
    x: Tensor, weight: PackedWeight, left: Tensor, right: Tensor, options: Options, transposed: bool
) -> Tensor:
    """x [B, M, K], weight [E, N, K], indices [G] -> [G, M, N]. An index out of range gives zeros."""
    spec, (batches, rows, _), target = weight.spec, x.shape, target_of(x.device)
    # A batch of x may meet several input scales, so it is always quantized as it is read.
    tiling = choose_tiling(
        spec, x.dtype, target, min(rows, 32) if spec.quantize_input else rows, len(left), transposed
    )
    tiling = tiling._replace(coded=False)
    plan = make_plan(spec, x.dtype, target, tiling, schedulers.batched, transposed, None, options.epilogue)
    source = read_input(x.flatten(0, 1), weight, tiling)
    out = output(x, (len(left), rows, spec.shape[2 if transposed else 1]), options.dtype)
    route = schedulers.Batches(numbers(left), numbers(right), spec.shape[0])
    slots = len(left) * triton.cdiv(rows, plan.rows)
    run(plan, source, operand(weight), out, route, slots, rows, batches, options.dependent_launch)
    return out.values
