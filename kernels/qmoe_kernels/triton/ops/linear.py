"""A linear layer: one weight times all the tokens."""

import functools

import torch
from torch import Tensor

from qmoe_kernels.packed import PackedWeight, WeightSpec
from qmoe_kernels.protocol.operands import Coded
from qmoe_kernels.protocol.options import DEFAULTS, CallOptions
from qmoe_kernels.schemes import NVFP4
from qmoe_kernels.triton import vendor
from qmoe_kernels.triton.launching.launch import cdiv, target_of
from qmoe_kernels.triton.launching.target import Target
from qmoe_kernels.triton.layouts.operands import Operand
from qmoe_kernels.triton.layouts.packing import operand
from qmoe_kernels.triton.loop import inputs, schedulers
from qmoe_kernels.triton.loop.kernel import Output, Plan
from qmoe_kernels.triton.loop.plans import Tiling, make_plan
from qmoe_kernels.triton.loop.products import output, read_input, run
from qmoe_kernels.triton.passes.sums import add_up
from qmoe_kernels.triton.tuning.choices import Choice, Problem
from qmoe_kernels.triton.tuning.tiling import Work, choose_tiling, heights_near, invariant_tiling, neighbours
from qmoe_kernels.triton.vendor import ruled


class LinearProblem(Problem):
    """A weight with that key, activations of `dtype`, and what else makes a variant of the kernel.

    Only `packed` weights may go to the copy engine, and only a plain call of one to a vendor.
    """

    def __init__(
        self,
        key: str,
        dtype: torch.dtype,
        bias: torch.dtype | None,
        device: torch.device,
        target: Target,
        options: CallOptions,
        transposed: bool,
        packed: bool,
    ) -> None:
        spec = WeightSpec.decode(key)
        super().__init__(f"linear {key} {dtype} {bias}", [spec], device, target)
        self.work = Work(spec, dtype, target, 1, 1, transposed, dense=True, copyable=packed)
        self.options = options
        plain = packed and not transposed and options.dtype in (None, dtype) and options.epilogue is None
        self.offered = vendor.DENSE if plain and device.type == "cuda" else {}
        self.plan = functools.cache(self._plan)

    def candidates(self, tokens: int) -> list[Choice]:
        work = self.work._replace(rows=tokens)
        rule = choose_tiling(work)
        others = [choose_tiling(work, height) for height in heights_near(work, rule.rows)]
        rest = [*neighbours(work, rule), *others]
        spec = work.spec
        vendors = [name for name, each in self.offered.items() if each.suits(spec, work.dtype, work.target)]
        vendors_lead = spec.scheme.is_float or (spec.scheme == NVFP4 and tokens >= ruled.MANY_ROWS)
        return [*vendors, rule, *rest] if vendors_lead else [rule, *vendors, *rest]

    def invariant(self) -> Choice:
        return invariant_tiling(self.work)

    def crowd(self, choice: Tiling | str) -> int:
        if isinstance(choice, str):
            return ruled.MANY_ROWS + 1
        return choice.rows * cdiv(4 * self.target.processors, self.work.blocks(choice)) + 1

    def _plan(self, tiling: Tiling) -> Plan:
        spec, dtype, target, *_ = work = self.work
        epilogue = self.options.epilogue if tiling.splits == 1 else None
        early = target.has_dependent_launch and tiling.rows <= 32 and not work.transposed
        return make_plan(
            spec, dtype, target, tiling, schedulers.dense, work.transposed, None, epilogue, early
        )

    def run(self, tiling: Tiling, x: inputs.Input, w: Operand, out: Output) -> Tensor:
        plan, options, rows, splits = self.plan(tiling), self.options, out.data.shape[0], tiling.splits
        parts = out if splits == 1 else output(out.data, (rows, splits, out.width), torch.float32)
        run(plan, x, w, parts, None, cdiv(rows, plan.rows), rows, 1, options.dependent_launch, splits)
        if splits > 1:
            add_up(parts.data, out, options, warps=1)
        return out.data


_problem = functools.cache(LinearProblem)


def linear_problem(
    weight: PackedWeight,
    dtype: torch.dtype,
    bias: Tensor | None,
    options: CallOptions = DEFAULTS,
    transposed: bool = False,
) -> LinearProblem:
    device, kind = weight.device, None if bias is None else bias.dtype
    return _problem(weight.key, dtype, kind, device, target_of(device), options, transposed, True)


def coded_problem(spec: WeightSpec, device: torch.device, options: CallOptions) -> LinearProblem:
    """For operands that are given as codes, with any strides."""
    return _problem(spec.encode(), torch.bfloat16, None, device, target_of(device), options, False, False)


def matmul(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    options: CallOptions = DEFAULTS,
    transposed: bool = False,
) -> Tensor:
    """`x @ weight.T + bias`, or `x @ weight + bias` if `transposed`."""
    spec, rows = weight.spec, x.shape[0]
    problem = linear_problem(weight, x.dtype, bias, options, transposed)
    choice = problem.choose(rows)
    if isinstance(choice, str):
        return vendor.DENSE[choice].run(x, weight, bias)
    if transposed and ruled.suits_floats(x, spec, options):
        return ruled.matmul(x, weight.tensors[0], bias, transposed)
    if options.epilogue_key and not transposed and ruled.suits_nvfp4(x, spec, options, problem.target):
        coded = inputs.quantize_activations(x, NVFP4, weight.input_scale)
        return ruled.nvfp4_matmul(coded, Coded(*operand(weight)[:3]), bias, options)
    out = output(x, (rows, spec.shape[transposed]), options.dtype, bias)
    source = inputs.float_input(x) if transposed else read_input(x, weight, choice.coded)
    return problem.run(choice, source, operand(weight), out)
