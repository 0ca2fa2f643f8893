"""The variant of the main loop for a weight's format and a tiling."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.torch_version import TorchVersion

from qmoe_kernels.activation import Activation
from qmoe_kernels.packed import WeightSpec
from qmoe_kernels.protocol.options import Epilogue
from qmoe_kernels.schemes import FLOAT, Element, ScaleCode, Scheme, Shift
from qmoe_kernels.triton.launching import compat
from qmoe_kernels.triton.launching.launch import INTERPRETED, cdiv, device_function
from qmoe_kernels.triton.launching.target import Target
from qmoe_kernels.triton.layouts.operands import STEP, OperandFormat, paired_format, plain_format
from qmoe_kernels.triton.layouts.packing import has_outer, is_plain
from qmoe_kernels.triton.loop import steps
from qmoe_kernels.triton.loop.gates import gate_of
from qmoe_kernels.triton.loop.kernel import Plan

_FENCES_COPIES = TorchVersion(triton.__version__) >= "3.7.1"
"""Earlier Tritons put no fence between a pipelined copy and the product that reads it, which sm100 needs."""


class Tiling(NamedTuple):
    """All that the number of tokens decides.

    `coded` activations are quantized before the launch. `pairs` is the most that a block looks through.
    """

    rows: int
    channels: int
    splits: int = 1
    coded: bool = False
    persistent: bool = False
    pairs: int = 0
    pipelined: bool = True

    def __str__(self) -> str:
        notes = {
            f"K in {self.splits}": self.splits > 1,
            "quantized ahead": self.coded,
            "persistent": self.persistent,
            "not pipelined": not self.pipelined,
            f"up to {self.pairs} pairs": self.pairs,
        }
        return ", ".join([f"{self.channels} x {self.rows}", *filter(notes.get, notes)])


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


def decoded_format(spec: WeightSpec, target: Target) -> OperandFormat:
    """Reads any weight in float32."""
    if is_plain(spec):
        return plain_format(spec.scheme, spec.shape[-1], target)
    return paired_format(spec.scheme, spec.scale_dtype, target, torch.float32, False)


def _weight_only(
    spec: WeightSpec, dtype: torch.dtype, target: Target, transposed: bool
) -> tuple[OperandFormat, torch.dtype]:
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
def operand_plan(spec: WeightSpec, dtype: torch.dtype, target: Target, transposed: bool, coded: bool) -> Plan:
    """The part of a plan that follows from the operands' formats."""
    rows, width = spec.shape[-2:]
    if spec.quantize_activations and spec.input_scheme is not None and not transposed:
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


def is_light(plan: Plan) -> bool:
    """Whether the weights are so narrow, and so cheap to decode, that a thread can take twice as many."""
    return (
        plan.step is steps.decoded and plan.w.work != tl.float32 and 0 < plan.w.bits <= 4 and not plan.w.late
    )


@functools.cache
def compiled_epilogue(epilogue: Epilogue | None) -> Any:
    if epilogue is None or epilogue.kernel is not None:
        return epilogue and epilogue.kernel
    function = device_function(epilogue.function)
    if not INTERPRETED:
        compat.drop_annotations(function)
    return function


def _warps(plan: Plan, tiling: Tiling) -> int:
    """AMD's warps are twice as wide. On sm90, one block of four decodes while another multiplies."""
    four_suffice = plan.native or (plan.target.capability == 90 and is_light(plan))
    sums = tiling.rows * tiling.channels
    return 8 if plan.target.capability and sums > (64 if four_suffice else 32) * 128 else 4


def _stages(plan: Plan, spec: WeightSpec, dtype: torch.dtype, tiling: Tiling) -> int:
    if not tiling.pipelined or (plan.target.capability // 10 in (10, 11) and not _FENCES_COPIES):
        return 1
    if not plan.target.capability or (
        plan.x.work == tl.float32 and plan.step in (steps.decoded, steps.transposed)
    ):
        return 2
    weight_bits = plan.w.bits + 1 if plan.w.bits else 8 * spec.scale_dtype.itemsize
    input_bits = plan.x.bits + 1 if plan.x.bits else 8 * dtype.itemsize
    stage = (tiling.channels * weight_bits + tiling.rows * input_bits) * plan.x.depth // 8
    # Short tiles wait on memory, which several blocks on one processor hide best. The widest are alone.
    sharing = 3 if tiling.rows <= 32 else 2 if tiling.channels < 256 else 1.2
    return min(max(int(plan.target.shared_memory / sharing / stage), 3), 5)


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
    early: bool = False,
    requantize: Scheme | None = None,
) -> Plan:
    plan, (height, width) = operand_plan(spec, dtype, target, transposed, tiling.coded), spec.shape[-2:]
    # Longer passes spread the loop's bookkeeping over more weights.
    if is_light(plan) and tiling.rows <= 16 and tiling.splits <= cdiv(width, 2 * STEP):
        plan = replace(plan, x=plain_format(FLOAT, width, target, dtype, 2 * STEP))
    ragged = (width if transposed else height) % tiling.channels != 0
    few_scales = not plan.w.scaled or (plan.w.block_rows % 128 == 0 and not (ragged and activation))
    return replace(
        plan,
        schedule=schedule,
        rows=tiling.rows,
        channels=tiling.channels,
        ragged=ragged,
        swapped=plan.step is steps.fp8 and tiling.rows >= 64 and few_scales,
        split_k=tiling.splits > 1,
        early=early,
        persistent=tiling.persistent,
        pairs=tiling.pairs,
        matrices=max(triton.next_power_of_2(spec.shape[0]), 64) if tiling.pairs else 0,
        gate=None if activation is None else gate_of(activation),
        epilogue=compiled_epilogue(epilogue),
        requantize=None if requantize is None else plain_format(requantize, STEP, target, dtype),
        warps=_warps(plan, tiling),
        stages=_stages(plan, spec, dtype, tiling),
    )
