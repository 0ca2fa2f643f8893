"""The matmuls: each picks a scheduler and starts the main loop."""

from typing import Any

import torch
import triton
from torch import Tensor

from qmoe_kernels.coded import Coded
from qmoe_kernels.groups import expert_of_rows
from qmoe_kernels.options import DEFAULTS, Options
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.schemes import NVFP4, Scheme
from qmoe_kernels.triton import inputs, schedulers, vendor
from qmoe_kernels.triton.inputs import Input, float_input
from qmoe_kernels.triton.kernel import Output, Plan, product
from qmoe_kernels.triton.launch import aligned, launch, target_of
from qmoe_kernels.triton.layout import operand, plain_operand
from qmoe_kernels.triton.numbers import numbers
from qmoe_kernels.triton.operands import Operand
from qmoe_kernels.triton.plans import Tiling, choose_tiling, make_plan, split_tiling
from qmoe_kernels.triton.sums import add_up
from qmoe_kernels.triton.target import Target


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
        out.data.device,
        *arguments,
        dependent=dependent,
        num_warps=plan.warps,
        num_stages=plan.stages,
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
    rows, whole = len(out.data), tiling.splits == 1
    target, epilogue = target_of(out.data.device), options.epilogue if whole else None
    plan = make_plan(spec, dtype, target, tiling, schedulers.dense, transposed, None, epilogue)
    parts = out if whole else output(out.data, (rows, tiling.splits, out.width), torch.float32)
    run(plan, x, w, parts, None, triton.cdiv(rows, plan.rows), rows, dependent=options.dependent_launch)
    if not whole:
        add_up(parts.data, out, options)
    return out.data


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
    target = target_of(x.device)
    if not transposed and vendor.suits_nvfp4(x, spec, options, target):
        coded = inputs.quantize_activations(x, NVFP4, weight.input_scale)
        return vendor.nvfp4_matmul(coded, Coded(*operand(weight)[:3]), bias, options)
    tiling = dense_tiling(spec, x.dtype, target, len(x), transposed)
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
    return out.data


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
    return out.data


def coded_matmul(
    a: Coded, b: Coded, schemes: tuple[Scheme, Scheme], width: int, options: Options, backend: str
) -> Tensor:
    """`a @ b.T` for two matrices, or for two batches of them. Codes may have any strides."""
    (*lead, rows, _), target = a.codes.shape, target_of(a.codes.device)
    spec = WeightSpec(
        backend, schemes[1], (*b.codes.shape[:-1], width), torch.float32, False, schemes[0], False, True
    )
    if vendor.suits_nvfp4(a.codes, spec, options, target):
        return vendor.nvfp4_matmul(a, b, None, options)
    if not target.has_async_products:
        # Transposing bytes in registers would spill them.
        a, b = (part._replace(codes=part.codes.contiguous()) for part in (a, b))
    out = output(a.codes, (*lead, rows, spec.shape[-2]), options.dtype)
    if lead:
        a = Coded(a.codes.flatten(0, 1), None if a.scales is None else a.scales.flatten(0, 1))
    x, w = Input(plain_operand(*a)), plain_operand(*b)
    if not lead:
        tiling = dense_tiling(spec, torch.bfloat16, target, rows)._replace(coded=True)
        return run_dense(x, w, spec, torch.bfloat16, tiling, out, options)
    tiling = choose_tiling(spec, torch.bfloat16, target, rows, lead[0])._replace(coded=True)
    plan = make_plan(spec, torch.bfloat16, target, tiling, schedulers.batched, False, None, options.epilogue)
    route, slots = schedulers.Batches(None, None, lead[0]), lead[0] * triton.cdiv(rows, plan.rows)
    run(plan, x, w, out, route, slots, rows, lead[0], options.dependent_launch)
    return out.data
