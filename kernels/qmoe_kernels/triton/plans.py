"""Choosing a variant of the main loop, by rule: nothing is tuned at run time."""

import ast
import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from qmoe_kernels.activation import Activation
from qmoe_kernels.options import Epilogue, is_batch_invariant
from qmoe_kernels.packed import WeightSpec
from qmoe_kernels.schemes import FLOAT, Element, ScaleCode, Scheme, Shift
from qmoe_kernels.triton import steps
from qmoe_kernels.triton.gates import gate_of
from qmoe_kernels.triton.kernel import Plan
from qmoe_kernels.triton.launch import INTERPRETED, device_function
from qmoe_kernels.triton.layout import has_outer, is_plain
from qmoe_kernels.triton.operands import STEP, Format, paired_format, plain_format
from qmoe_kernels.triton.target import Target

MOST_ROWS = 128
_INVARIANT_ROWS = 64
_MOST_SPLITS = 8


class Tiling(NamedTuple):
    """All that the number of tokens decides.

    `narrow` halves the channels, to fill the device. `coded` activations are quantized before the launch.
    """

    rows: int
    narrow: bool = False
    splits: int = 1
    coded: bool = False
    pairs: int = 0


def quantized_step(weights: Scheme, inputs: Scheme) -> Any:
    """The step that multiplies those two kinds of codes, if there is one."""
    if weights.scale_code in (ScaleCode.E4M3, ScaleCode.E8M0):
        grids = {(scheme.scale_code, scheme.block_n, scheme.block_k) for scheme in (weights, inputs)}
        elements = {weights.element, inputs.element}
        mx = grids == {(ScaleCode.E8M0, 1, 32)} and elements <= {Element.E2M1, Element.E4M3}
        nvfp4 = grids == {(ScaleCode.E4M3, 1, 16)} and elements == {Element.E2M1}
        return steps.block_scaled if mx or nvfp4 else None
    by_step = inputs.scale_code is ScaleCode.FLOAT and (inputs.block_n, inputs.block_k) == (1, STEP)
    fits = weights.block_k % STEP == 0 and (by_step or inputs.scale_code is ScaleCode.NONE)
    return steps.fp8 if fits and weights.element is inputs.element is Element.E4M3 else None


def is_native(weights: Scheme, target: Target) -> bool:
    """Whether tensor cores take such weights, and quantized activations to match, as they are."""
    needs = {ScaleCode.E4M3: target.has_nvfp4, ScaleCode.E8M0: target.has_mx}
    return needs.get(weights.scale_code, target.has_fp8)


def decoded_format(spec: WeightSpec, target: Target) -> Format:
    """Reads any weight in float32."""
    if is_plain(spec):
        return plain_format(spec.scheme, spec.shape[-1], target)
    return paired_format(spec.scheme, spec.scale_dtype, target, torch.float32, False)


def _weight_only(
    spec: WeightSpec, dtype: torch.dtype, target: Target, transposed: bool
) -> tuple[Format, torch.dtype]:
    """How to decode a quantized weight, and the dtype in which it meets the activations.

    A weight is rounded at most once. Scales that `dtype` cannot hold are applied in float32: to each step's
    product if they can wait, else to the codes. Float16 lacks the range for the latter.
    """
    scheme = spec.scheme
    exact = {
        ScaleCode.NONE: True,
        ScaleCode.FLOAT: spec.scale_dtype == dtype and scheme.element is Element.UINT,
        ScaleCode.E4M3: scheme.element is Element.E2M1,
        ScaleCode.E8M0: dtype == torch.bfloat16 and scheme.element is not Element.UINT,
    }[scheme.scale_code]
    can_wait = (
        scheme.scale_code is ScaleCode.FLOAT
        and scheme.block_k % STEP == 0
        and scheme.shift is not Shift.OFFSET
    )
    late = not exact and can_wait and not transposed and dtype != torch.float32
    if is_plain(spec) or not (exact or late) or (transposed and has_outer(spec)):
        return decoded_format(spec, target), dtype if dtype == torch.bfloat16 else torch.float32
    in_pairs = target.capability and (dtype == torch.bfloat16 or scheme.element is not Element.E2M1)
    return paired_format(scheme, spec.scale_dtype, target, dtype if in_pairs else torch.float32, late), dtype


@functools.cache
def _operands(spec: WeightSpec, dtype: torch.dtype, target: Target, transposed: bool, coded: bool) -> Plan:
    """The part of a plan that follows from the operands' formats."""
    rows, width = spec.shape[-2:]
    if spec.quantize_input and spec.input_scheme is not None and not transposed:
        native = is_native(spec.scheme, target)
        inputs = plain_format(spec.input_scheme, width, target, as_fp8=native)
        return Plan(
            inputs if coded else plain_format(FLOAT, width, target),
            plain_format(spec.scheme, width, target, as_fp8=native),
            None if coded else inputs,
            quantized_step(spec.scheme, spec.input_scheme),
            native,
        )
    if spec.scheme.is_float and not transposed:
        work = dtype if dtype == spec.scale_dtype else torch.float32
        both = plain_format(FLOAT, width, target, work, STEP // work.itemsize)
        return Plan(both, both, None, steps.decoded)
    weights, work = _weight_only(spec, dtype, target, transposed)
    if transposed:
        inputs = plain_format(FLOAT, rows, target, work, STEP // work.itemsize)
        return Plan(inputs, weights, None, steps.transposed, transposed=True)
    return Plan(plain_format(FLOAT, width, target, work), weights, None, steps.decoded)


def _tallest(plan: Plan) -> int:
    """The most rows whose sums fit in registers, beside the operands."""
    if plan.step in (steps.decoded, steps.transposed) and plan.x.work == tl.float32:
        return 16
    two_sums = plan.w.late or plan.step is steps.fp8
    roomy = plan.target.has_async_products and (plan.native or plan.step is steps.decoded)
    return MOST_ROWS if roomy and not two_sums else 64


def choose_tiling(
    spec: WeightSpec, dtype: torch.dtype, target: Target, rows: int, groups: int = 1, transposed: bool = False
) -> Tiling:
    """For `groups` runs of about `rows` rows. Batch invariance gets one variant, whatever the batch."""
    tallest = _tallest(_operands(spec, dtype, target, transposed, False))
    quantized = spec.quantize_input and not transposed
    if is_batch_invariant():
        return Tiling(min(_INVARIANT_ROWS, tallest), coded=quantized)
    height = min(max(triton.next_power_of_2(rows), 16), tallest)
    blocks = groups * triton.cdiv(rows, height) * triton.cdiv(spec.shape[-1 if transposed else -2], 128)
    return Tiling(height, height <= 32 and blocks < 2 * target.processors, coded=quantized and height > 32)


def split_tiling(tiling: Tiling, spec: WeightSpec, target: Target, transposed: bool) -> Tiling:
    """Cut K until one row of narrow tiles fills the device, leaving each block four steps or more."""
    channels, depth = spec.shape[:-3:-1] if transposed else spec.shape[-2:]
    wanted = triton.cdiv(2 * target.processors, triton.cdiv(channels, 128 if transposed else 64))
    splits = min(wanted, depth // (4 * STEP), _MOST_SPLITS) if tiling.narrow else 1
    return tiling._replace(splits=max(splits, 1))


@functools.cache
def compiled_epilogue(epilogue: Epilogue | None) -> Any:
    if epilogue is None or epilogue.kernel is not None:
        return epilogue and epilogue.kernel
    function = device_function(epilogue.function)
    if not INTERPRETED:
        # Triton evaluates annotations, and knows none of torch's types.
        tree = function.parse()
        for parameter in tree.body[0].args.args:
            parameter.annotation = None
        function._unsafe_update_src(ast.unparse(tree))
    return function


@functools.cache
def make_plan(
    spec: WeightSpec,
    dtype: torch.dtype,
    target: Target,
    tiling: Tiling,
    schedule: Any,
    transposed: bool = False,
    activation: Activation | None = None,
    epilogue: Epilogue | None = None,
) -> Plan:
    plan = _operands(spec, dtype, target, transposed, tiling.coded)
    fixed = transposed or plan.step is steps.block_scaled
    channels = 64 if (tiling.narrow or _tallest(plan) == 16) and not fixed else 128
    # Longer passes spread the loop's bookkeeping over more weights.
    light = plan.step is steps.decoded and plan.w.work != tl.float32 and 0 < plan.w.bits <= 4
    if light and tiling.rows == 16 and not plan.w.late:
        plan = replace(plan, x=plain_format(FLOAT, spec.shape[-1], target, dtype, 2 * STEP))
    # AMD's warps are twice as wide.
    warps = 8 if target.capability and tiling.rows > (64 if plan.native else 32) else 4
    ragged = spec.shape[-1 if transposed else -2] % channels != 0
    one_scale = not plan.w.scaled or (plan.w.block_rows % channels == 0 and not (ragged and activation))

    weight_bits = plan.w.bits + 1 if plan.w.bits else 8 * spec.scale_dtype.itemsize
    input_bits = plan.x.bits + 1 if plan.x.bits else 8 * dtype.itemsize
    stage = (channels * weight_bits + tiling.rows * input_bits) * plan.x.depth // 8
    # Decoding waits on memory, which several blocks on one processor hide best.
    budget = target.shared_memory // (3 if tiling.rows <= 32 else 2)
    return replace(
        plan,
        schedule=schedule,
        rows=tiling.rows,
        channels=channels,
        ragged=ragged,
        swapped=plan.step is steps.fp8 and tiling.rows >= 64 and one_scale,
        splits=tiling.splits,
        pairs=tiling.pairs,
        matrices=max(triton.next_power_of_2(spec.shape[0]), 64) if tiling.pairs else 0,
        gate=None if activation is None else gate_of(activation),
        epilogue=compiled_epilogue(epilogue),
        warps=warps,
        stages=min(max(budget // stage, 3), 5) if target.capability and _tallest(plan) > 16 else 2,
    )
