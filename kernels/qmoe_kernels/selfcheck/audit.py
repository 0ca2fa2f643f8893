"""Compile the launches that the ops pick for a GPU, without one, and look for what is wrong or slow."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from qmoe_kernels.activation import CLAMPED_SWIGLU, Activation
from qmoe_kernels.backends import use_backend
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.embedding import embedding
from qmoe_kernels.ops.fused_moe import fused_moe
from qmoe_kernels.ops.masked_moe import masked_moe
from qmoe_kernels.ops.matmul import matmul
from qmoe_kernels.packed import PackedWeight, pack
from qmoe_kernels.protocol.operands import Experts
from qmoe_kernels.selfcheck import hazards
from qmoe_kernels.selfcheck.binary import Binary, read_binary
from qmoe_kernels.selfcheck.offloaded import sample_cache
from qmoe_kernels.selfcheck.samples import SAMPLES, Sample, library_calls
from qmoe_kernels.triton.launching.compiling import compile_launch, compilers, variant
from qmoe_kernels.triton.launching.launch import INTERPRETED, Launch, assuming, recording
from qmoe_kernels.triton.launching.target import Target
from qmoe_kernels.triton.loop import steps
from qmoe_kernels.triton.loop.kernel import Plan
from qmoe_kernels.triton.loop.plans import is_native
from qmoe_kernels.triton.ops.linear import linear_problem
from qmoe_kernels.triton.ops.matmuls import masked_row_counts
from qmoe_kernels.triton.ops.moe import moe_problem
from qmoe_kernels.triton.passes import caching
from qmoe_kernels.triton.tuning.choices import RANGES, Choice, Problem, trying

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


def _with_choice(choice: Choice, call: Callable[[], object]) -> None:
    with trying(choice):
        call()


def _every_candidate(prefix: str, problem: Problem, call: Callable[[], object]) -> Workloads:
    """A variant does not depend on the size of the batch, only on the choice that was made for it."""
    return {
        f"{prefix}{end} tokens{f', candidate {rank}' * (rank > 0)}": partial(_with_choice, choice, call)
        for end in RANGES
        for rank, choice in enumerate(problem.candidates(end))
    }


def _layer_workloads(sample: Sample, thorough: bool) -> Workloads:
    """Unless `thorough`, only gate and up are in the sample's format, so that samples share the rest."""
    gate_up = blank_weight(sample, (EXPERTS, 2 * INTERMEDIATE, HIDDEN))
    down = blank_weight(
        sample if thorough else Sample("int4-g64", dtype=sample.dtype), (EXPERTS, HIDDEN, INTERMEDIATE)
    )
    empty = partial(torch.empty, dtype=sample.dtype)

    def layer(tokens: int, **extras: object) -> None:
        routing = torch.empty(tokens, TOP_K, dtype=torch.int32), empty(tokens, TOP_K)
        fused_moe(empty(tokens, HIDDEN), gate_up, down, *routing, **extras)  # type: ignore[arg-type]

    def masked(expected: int) -> None:
        x, counts = empty(EXPERTS, 1, HIDDEN), torch.empty(EXPERTS, dtype=torch.int32)
        masked_moe(torch.empty_like(x), x, counts, expected, [gate_up], down)

    work: Workloads = {"decode": partial(layer, DECODE), "prefill": partial(layer, PREFILL)}
    if thorough:
        linear = blank_weight(sample, (HIDDEN, HIDDEN))
        experts = moe_problem(Experts(gate_up, down, EXPERTS), sample.dtype, TOP_K)
        work |= _every_candidate("", experts, partial(layer, 1))
        dense = partial(matmul, empty(1, HIDDEN), linear, empty(HIDDEN))
        work |= _every_candidate("matmul, ", linear_problem(linear, sample.dtype, empty(HIDDEN)), dense)
        biases = {"gate_up_bias": empty(EXPERTS, 2 * INTERMEDIATE), "down_bias": empty(EXPERTS, HIDDEN)}
        work["every option"] = partial(
            layer, DECODE, activation=CLAMPED_SWIGLU, weight_on_input=True, **biases
        )
        softened = Activation(limit=7, limit_after=True, gate_cap=4, up_cap=25)
        work["soft limits"] = partial(layer, PREFILL, activation=softened)
        for rows in masked_row_counts([gate_up, down], sample.dtype):
            work[f"masked, {rows} rows"] = partial(masked, rows)
        work["embedding"] = partial(embedding, torch.empty(1, dtype=torch.int64), linear, sample.dtype)
    return {f"{sample.name}, {name}": call for name, call in work.items()}


def _cache_step(experts: int) -> None:
    cache = sample_cache(_CPU, experts, TOP_K, [8])
    cache.bring(cache.shelves[0], torch.empty(1, TOP_K, dtype=torch.int32), caching.LEARN | caching.IN_PLACE)


def workloads(target: Target) -> Workloads:
    """Decode and prefill in each format that the target runs, and the other ops. On sm90, all candidates."""
    found: Workloads = {}
    with assuming(target), use_backend("triton"):
        for sample in SAMPLES:
            if sample.inputs is None or is_native(sample.inputs, target):
                found |= _layer_workloads(sample, target.name == "sm90" and sample.name in _THOROUGH)
        found |= {f"expert cache of {count}": partial(_cache_step, count) for count in (32, EXPERTS, 512)}
        return found | library_calls(_CPU)


def launches(call: Callable[[], object], target: Target) -> list[Launch]:
    with assuming(target), use_backend("triton"), recording() as recorded:
        call()
    return recorded


def _expected_instruction(plan: Plan) -> str:
    capability, scaled = plan.target.capability, plan.step is steps.block_scaled and plan.native
    if not capability:
        return "v_mfma_scale" if scaled else "v_mfma"
    if plan.rows < 16:
        # For so short a tile, Triton 3.6 takes the older instruction.
        return "mma"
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
    if plan.persistent:
        wanted = inputs // 16 * 16
        if not any(line.startswith("UTMALDG") for line in binary.loop):
            yield "the copy engine does not bring the weights"
    if 16 * sum(bool(_WIDE_LOAD.match(line)) for line in binary.loop) < wanted:
        yield "weight loads are narrower than 128 bits"


def _miscompiles(binary: Binary, warps: int) -> Iterator[str]:
    if race := next(hazards.register_races(binary.code), None):
        yield f"a race: `{race}` overwrites a register that a wgmma still reads"
    if warps > 4 and (refill := next(hazards.early_refills(binary.code), None)):
        yield f"a race: `{refill}` refills shared memory that other warps may still read"
    if re.search(r"add\.[su]16x2", binary.assembly):
        yield "add.s16x2, whose constant the assembler of CUDA 12.9 can lose"


def _bytes_in_flight(binary: Binary) -> int:
    """The most that a thread asks for in wide loads, before it stores any."""
    text = "\n".join(line for _, line in binary.code) or binary.assembly
    return 16 * max(len(_WIDE_LOAD.findall(run)) for run in re.split(r"STG|(?:global|buffer)_store", text))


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
    if kernel == "move" and _bytes_in_flight(binary) * 4 * (32 if target.capability else 64) < caching.PIECE:
        faults.append("a piece of an expert does not cross the bus at once, in loads of 128 bits")
    if target.capability == 90:
        faults += _miscompiles(binary, launch.options.get("num_warps", 4))
    return Finding(target.name, workload, kernel, binary.shared_memory, binary.registers, per_weight, faults)


def audit(target: Target, wanted: Callable[[str], bool]) -> Iterator[Finding]:
    """Each distinct kernel of the workloads whose names are wanted."""
    if INTERPRETED:
        raise QmoeError("kernels cannot be compiled while TRITON_INTERPRET is set")
    calls, distinct = workloads(target), dict[object, tuple[str, Launch]]()
    for name in filter(wanted, calls):
        for launch in launches(calls[name], target):
            distinct.setdefault(variant(launch, target), (name, launch))
    with compilers() as pool:
        for each, future in [(each, pool.submit(_inspect, target, *each)) for each in distinct.values()]:
            # Python 3.11's parser can fail when threads take turns in it.
            yield _inspect(target, *each) if isinstance(future.exception(), SystemError) else future.result()
