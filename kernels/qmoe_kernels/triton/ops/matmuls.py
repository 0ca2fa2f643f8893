"""The matmuls over many matrices, and that of two coded operands. Their tiles follow the rule."""

import functools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from qmoe_kernels.activation import Activation
from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.protocol.groups import expert_of_rows
from qmoe_kernels.protocol.operands import Coded, Masked
from qmoe_kernels.protocol.options import DEFAULTS, CallOptions, is_batch_invariant
from qmoe_kernels.schemes import Scheme
from qmoe_kernels.triton.launching.launch import aligned, cdiv, target_of
from qmoe_kernels.triton.launching.target import Target
from qmoe_kernels.triton.layouts.packing import operand, plain_operand
from qmoe_kernels.triton.loop import schedulers
from qmoe_kernels.triton.loop.inputs import Input, float_input
from qmoe_kernels.triton.loop.kernel import Output
from qmoe_kernels.triton.loop.plans import Tiling, make_plan
from qmoe_kernels.triton.loop.products import most_slots, output, read_input, run
from qmoe_kernels.triton.ops.linear import coded_problem
from qmoe_kernels.triton.passes import ranges
from qmoe_kernels.triton.primitives.numbers import numbers
from qmoe_kernels.triton.tuning.tiling import Work, choose_tiling, invariant_tiling
from qmoe_kernels.triton.vendor import ruled

_MOST_EXPECTED = 96
"""More rows for each expert would get tiles of 128, which leave no registers for a loop over tiles."""

_remembered_tiling = functools.lru_cache(4096)(choose_tiling)


def _tiling(work: Work) -> Tiling:
    return invariant_tiling(work) if is_batch_invariant() else _remembered_tiling(work)


def grouped_tiling(
    spec: WeightSpec, dtype: torch.dtype, target: Target, rows: int, groups: int, transposed: bool = False
) -> Tiling:
    return _tiling(Work(spec, dtype, target, cdiv(rows, groups), min(groups, rows), transposed))


def grouped_token_counts(weights: Sequence[PackedWeight], top_k: int, dtype: torch.dtype) -> list[int]:
    """For a layer that runs as grouped matmuls, the least token count that reaches each set of variants."""
    target, experts = target_of(weights[0].device), weights[0].shape[0]
    floats = any(weight.spec.scheme.is_float for weight in weights)

    # A float16 layer has float32 between its stages.
    dtypes = (dtype, torch.float32) if dtype == torch.float16 else (dtype,)
    kinds = [(weight.spec, each) for weight in weights for each in dtypes]

    def variants(tokens: int) -> Hashable:
        tilings = [grouped_tiling(*kind, target, tokens * top_k, experts) for kind in kinds]
        return *tilings, floats and tokens * top_k >= ruled.MANY_ROWS * experts

    limit = max(ruled.MANY_ROWS * experts, 128 * target.processors) // top_k + 2
    return sorted({variants(tokens): tokens for tokens in range(limit, 0, -1)}.values())


def grouped_matmul(
    x: Tensor,
    weight: PackedWeight,
    offsets: Tensor,
    expert_ids: Tensor | None,
    bias: Tensor | None,
    options: CallOptions = DEFAULTS,
    transposed: bool = False,
) -> Tensor:
    spec, rows, groups, target = weight.spec, len(x), len(offsets) - 1, target_of(x.device)
    ranges.check_offsets(offsets, rows)
    if expert_ids is not None:
        ranges.check_experts(expert_ids, spec.shape[0])
    if expert_ids is None and not transposed and ruled.suits_groups(x, spec, bias, options, target):
        return ruled.grouped_matmul(x, weight.tensors[0], offsets, options)
    tiling = grouped_tiling(spec, x.dtype, target, rows, groups, transposed)
    plan = make_plan(spec, x.dtype, target, tiling, schedulers.grouped, transposed, None, options.epilogue)
    owners = expert_of_rows(rows, offsets, expert_ids) if tiling.coded and spec.has_input_scale else None
    source = float_input(x) if transposed else read_input(x, weight, tiling.coded, owners)
    out = output(x, (rows, spec.shape[2 if transposed else 1]), options.dtype, bias)
    route = schedulers.Groups(numbers(offsets), numbers(expert_ids), spec.shape[0])
    slots = most_slots(rows, groups + 2, plan.rows)
    run(plan, source, operand(weight), out, route, slots, rows, groups, options.dependent_launch)
    return out.data


def gather_matmul(
    x: Tensor, weight: PackedWeight, left: Tensor, right: Tensor, options: CallOptions, transposed: bool
) -> Tensor:
    """x [B, M, K], weight [E, N, K], indices [G] -> [G, M, N]."""
    spec, (batches, rows, _), target = weight.spec, x.shape, target_of(x.device)
    ranges.check_batches(left, batches)
    ranges.check_experts(right, spec.shape[0])
    # A batch of x may meet several input scales, so it is always quantized as it is read.
    height = min(rows, 24) if spec.quantize_activations else rows
    tiling = _tiling(Work(spec, x.dtype, target, height, len(left), transposed))._replace(coded=False)
    plan = make_plan(spec, x.dtype, target, tiling, schedulers.batched, transposed, None, options.epilogue)
    source = read_input(x.flatten(0, 1), weight, False)
    out = output(x, (len(left), rows, spec.shape[2 if transposed else 1]), options.dtype)
    route = schedulers.Batches(numbers(left), numbers(right), spec.shape[0])
    slots = len(left) * cdiv(rows, plan.rows)
    run(plan, source, operand(weight), out, route, slots, rows, batches, options.dependent_launch)
    return out.data


def _masked_tiling(spec: WeightSpec, dtype: torch.dtype, target: Target, expected: int) -> Tiling:
    return _tiling(Work(spec, dtype, target, min(expected, _MOST_EXPECTED), spec.shape[0]))


def masked_row_counts(weights: Sequence[PackedWeight], dtype: torch.dtype) -> list[int]:
    """The least number of expected rows that reaches each set of variants."""
    target = target_of(weights[0].device)

    def variants(expected: int) -> Hashable:
        return tuple(_masked_tiling(weight.spec, dtype, target, expected) for weight in weights)

    return sorted({variants(expected): expected for expected in range(_MOST_EXPECTED, 0, -1)}.values())


def masked_matmul(
    out: Tensor,
    batches: Masked,
    weight: PackedWeight,
    bias: Tensor | None,
    activation: Activation | None,
    options: CallOptions,
) -> None:
    x, counts, expected = batches
    spec, (experts, rows, _), target = weight.spec, x.shape, target_of(x.device)
    ranges.check_counts(counts, rows)
    tiling = _masked_tiling(spec, x.dtype, target, expected)
    plan = make_plan(spec, x.dtype, target, tiling, schedulers.masked, False, activation, options.epilogue)
    source = read_input(x.flatten(0, 1), weight, tiling.coded, counts=counts)
    dense = Output(aligned(out), out.shape[2], None if bias is None else aligned(bias))
    route, slots = numbers(counts), experts * cdiv(rows, plan.rows)
    run(plan, source, operand(weight), dense, route, slots, rows, experts, options.dependent_launch)
    if dense.data is not out:
        out.copy_(dense.data)


def coded_matmul(
    a: Coded, b: Coded, schemes: tuple[Scheme, Scheme], width: int, options: CallOptions
) -> Tensor:
    """`a @ b.T` for two matrices, or for two batches of them. Codes may have any strides."""
    (*lead, rows, _), target = a.codes.shape, target_of(a.codes.device)
    spec = WeightSpec(
        "triton", schemes[1], (*b.codes.shape[:-1], width), torch.float32, False, schemes[0], False, True
    )
    if ruled.suits_nvfp4(a.codes, spec, options, target):
        return ruled.nvfp4_matmul(a, b, None, options)
    if not target.has_async_products:
        # Transposing bytes in registers would spill them.
        a, b = (part._replace(codes=part.codes.contiguous()) for part in (a, b))
    out = output(a.codes, (*lead, rows, spec.shape[-2]), options.dtype)
    if lead:
        a = Coded(a.codes.flatten(0, 1), None if a.scales is None else a.scales.flatten(0, 1))
    x, w = Input(plain_operand(*a)), plain_operand(*b)
    if not lead:
        problem = coded_problem(spec, a.codes.device, options)
        return problem.run(problem.choose(rows), x, w, out)
    tiling = _tiling(Work(spec, torch.bfloat16, target, rows, lead[0]))
    plan = make_plan(spec, torch.bfloat16, target, tiling, schedulers.batched, False, None, options.epilogue)
    route, slots = schedulers.Batches(None, None, lead[0]), lead[0] * cdiv(rows, plan.rows)
    run(plan, x, w, out, route, slots, rows, lead[0], options.dependent_launch)
    return out.data
