"""Refusing indices that are out of range, on the device and without waiting for it.

The main loop only steps around such an index: an assertion in it would serialize its matrix instructions.
"""

import triton
import triton.language as tl
from torch import Tensor

from qmoe_kernels.triton.launching.launch import cdiv, launch, target_of
from qmoe_kernels.triton.primitives.intrinsics import await_inputs
from qmoe_kernels.triton.primitives.numbers import load_checked, load_integers, numbers

_BLOCK = 1024


@triton.jit(do_not_specialize=["count", "largest"], debug=True)
def _check(
    source: tl.tuple,
    count: tl.tensor,
    largest: tl.tensor,
    LEAST: tl.constexpr,
    RISING: tl.constexpr,
    FAULT: tl.constexpr,
    BLOCK: tl.constexpr,
    TARGET: tl.constexpr,
) -> None:
    await_inputs(TARGET)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    least = tl.maximum(load_integers(source, at - 1, (at > 0) & (at < count)), LEAST) if RISING else LEAST
    load_checked(source, at, at < count, least, largest, FAULT)


def _require(values: Tensor, least: int, largest: int, rising: bool, fault: str) -> None:
    arguments = numbers(values), len(values), largest, least, rising, fault, _BLOCK, target_of(values.device)
    launch(_check, (cdiv(len(values), _BLOCK),), values.device, *arguments, sanitize_overflow=False)


def check_experts(ids: Tensor, experts: int) -> None:
    _require(ids, -1, experts, False, "an expert id is out of range")


def check_batches(ids: Tensor, batches: int) -> None:
    _require(ids, -1, batches - 1, False, "a left index is out of range")


def check_offsets(offsets: Tensor, rows: int) -> None:
    _require(offsets, 0, rows, True, "offsets are out of order or out of range")


def check_counts(counts: Tensor, rows: int) -> None:
    _require(counts, 0, rows, False, "a count is out of range")
