"""Compile the launches that the ops pick for a GPU, without one, and look for what would make them slow."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from qmoe_kernels.activation import CLAMPED_SWIGLU
from qmoe_kernels.backend import use_backend
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.embedding import embedding
from qmoe_kernels.ops.fused_moe import fused_moe
from qmoe_kernels.ops.matmul import matmul
from qmoe_kernels.packed import PackedWeight, pack
from qmoe_kernels.samples import SAMPLES, Sample, library_calls
from qmoe_kernels.triton import steps
from qmoe_kernels.triton.binary import Binary, compile_launch, read_binary, variant
from qmoe_kernels.triton.kernel import Plan
from qmoe_kernels.triton.launch import INTERPRETED, Launch, assuming, recording
from qmoe_kernels.triton.plans import is_native
from qmoe_kernels.triton.support import matmul_token_counts, moe_token_counts
from qmoe_kernels.triton.target import Target

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
"""The layer of Qwen3-30B-A3B."""

DECODE, PREFILL = 32, 4096

_THOROUGH = ("int4-g64 x bfloat16", "fp8-block x fp8-block-1x128")
_WIDE_LOAD = re.compile(r"LDG(STS)?\S*\.128|(global|buffer)_load\w*_dwordx4")
_CPU = torch.device("cpu")

Workloads = dict[str, Callable[[], object]]


@dataclass(frozen=True)
class Finding:
    """One compiled kernel. `per_weight` is the main loop's instructions for each weight and thread."""

    target: str
    workload: str
    kernel: str
    shared_memory: int
    registers: int
    per_weight: float | None
    faults: list[str]


def blank_weight(sample: Sample, shape: tuple[int, ...]) -> PackedWeight:
    """A packed weight whose memory is never touched."""
    small = sample.weight((*[1] * (len(shape) - 1), 16), _CPU)
    *lead, rows, width = shape
    size = width if small.scheme.is_float else small.scheme.row_bytes(width)
    shapes = {"codes": (*lead, rows, size), "row_scale": (*lead, rows)}
    tensors = {
        name: torch.empty(
            shapes.get(name, (*lead, *small.scheme.grid(rows, width))), dtype=part.dtype, device="meta"
        )
        for name, part in small.tensors().items()
    }
    packed = pack(small.with_tensors(tensors, shape), "triton", True)
    return replace(packed, operands=[torch.empty_like(part, device=_CPU) for part in packed.operands])


def _layer_workloads(sample: Sample, thorough: bool) -> Workloads:
    """Unless `thorough`, only gate and up are in the sample's format, so that samples share the rest."""
    gate_up = blank_weight(sample, (EXPERTS, 2 * INTERMEDIATE, HIDDEN))
    down = blank_weight(sample if thorough else SAMPLES[0], (EXPERTS, HIDDEN, INTERMEDIATE))
    empty = partial(torch.empty, dtype=sample.dtype)

    def layer(tokens: int, **extras: object) -> None:
        routing = torch.empty(tokens, TOP_K, dtype=torch.int32), empty(tokens, TOP_K)
        fused_moe(empty(tokens, HIDDEN), gate_up, down, *routing, **extras)  # type: ignore[arg-type]

    work: Workloads = {"decode": partial(layer, DECODE), "prefill": partial(layer, PREFILL)}
    if thorough:
        linear = blank_weight(sample, (HIDDEN, HIDDEN))
        for tokens in moe_token_counts([gate_up], down, TOP_K, sample.dtype, True):
            work[f"{tokens} tokens"] = partial(layer, tokens)
        for tokens in matmul_token_counts(linear, sample.dtype):
            work[f"matmul, {tokens} tokens"] = partial(matmul, empty(tokens, HIDDEN), linear, empty(HIDDEN))
        biases = {"gate_up_bias": empty(EXPERTS, 2 * INTERMEDIATE), "down_bias": empty(EXPERTS, HIDDEN)}
        work["every option"] = partial(
            layer, DECODE, activation=CLAMPED_SWIGLU, weight_on_input=True, **biases
        )
        work["embedding"] = partial(embedding, torch.empty(1, dtype=torch.int64), linear, sample.dtype)
    return {f"{sample.name}, {name}": call for name, call in work.items()}


def workloads(target: Target) -> Workloads:
    """Decode and prefill in every format that the target runs, and the other ops. On sm90, every tile too."""
    found: Workloads = {}
    with assuming(target):
        for sample in SAMPLES:
            if sample.inputs is None or is_native(sample.inputs, target):
                found |= _layer_workloads(sample, target.name == "sm90" and sample.name in _THOROUGH)
    return found | library_calls(_CPU)


def launches(call: Callable[[], object], target: Target) -> list[Launch]:
    with assuming(target), use_backend("triton"), recording() as recorded:
        call()
    return recorded


def _expected_instruction(plan: Plan) -> str:
    capability, scaled = plan.target.capability, plan.step is steps.block_scaled and plan.native
    if not capability:
        return "v_mfma_scale" if scaled else "v_mfma"
    return "block_scale" if scaled else {90: "wgmma", 100: "tcgen05.mma"}.get(capability, "mma.sync")


def _threads(plan: Plan) -> int:
    return plan.warps * (32 if plan.target.capability else 64)


def _loop_faults(launch: Launch, plan: Plan, binary: Binary) -> Iterator[str]:
    if (instruction := _expected_instruction(plan)) not in binary.assembly:
        yield f"no {instruction}"
    products, waits = (
        sum(bool(re.match(form, line)) for line in binary.loop) for form in (".GMMA", "WARPGROUP.DEPBAR.*0x0")
    )
    if waits >= products > 4:
        yield "each matrix instruction waits for the last"
    # The widest field of the codes, and the activations where they are enough, must come 16 bytes at a time.
    x, w = launch.arguments[:2]
    bits = plan.w.low_bits or plan.w.bits or 8 * w.codes.dtype.itemsize
    inputs = plan.rows * plan.x.depth // plan.x.packing * x.rows.codes.dtype.itemsize // _threads(plan)
    wanted = plan.channels * plan.x.depth * bits // 8 // _threads(plan) + inputs // 16 * 16
    if 16 * sum(bool(_WIDE_LOAD.match(line)) for line in binary.loop) < wanted:
        yield "weight loads are narrower than 128 bits"


def _inspect(target: Target, workload: str, launch: Launch) -> Finding:
    binary, plan = read_binary(compile_launch(launch, target)), launch.arguments[-1]
    kernel, per_weight, faults = launch.kernel.__name__.lstrip("_"), None, []
    if binary.shared_memory > target.shared_memory:
        faults.append(f"shared memory is over the limit of {target.shared_memory}")
    if binary.spilled:
        faults.append(f"{binary.spilled} bytes spill")
    if isinstance(plan, Plan):
        kernel = plan.name
        per_weight = len(binary.loop) * _threads(plan) / (plan.channels * plan.x.depth)
        faults += _loop_faults(launch, plan, binary)
    return Finding(target.name, workload, kernel, binary.shared_memory, binary.registers, per_weight, faults)


def audit(target: Target, wanted: Callable[[str], bool]) -> Iterator[Finding]:
    """Each distinct kernel of the workloads whose names are wanted."""
    if INTERPRETED:
        raise QmoeError("kernels cannot be compiled while TRITON_INTERPRET is set")
    calls, seen = workloads(target), set()
    for name in filter(wanted, calls):
        for launch in launches(calls[name], target):
            if (key := variant(launch, target)) not in seen:
                seen.add(key)
                yield _inspect(target, name, launch)
