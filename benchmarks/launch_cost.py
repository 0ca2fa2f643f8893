"""What a call costs on the host, beside a bare Triton launch. The driver is a stub, so no GPU is needed.

python -m benchmarks.launch_cost
"""

import ctypes
import time
from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl

from qmoe_kernels import fused_moe, matmul
from qmoe_kernels.selfcheck.audit import blank_weight
from qmoe_kernels.selfcheck.samples import SAMPLES
from tests.gpu.stub_driver import stub_driver

FORMATS = ("int4-g64 x bfloat16", "fp8-block x fp8-block-1x128")
ROUNDS, CALLS = 200, 20
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


@triton.jit
def add(x: tl.tensor, y: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)


def calls() -> dict[str, Callable[[], object]]:
    vector = torch.empty(1024)
    found: dict[str, Callable[[], object]] = {"bare": lambda: add[(1,)](vector, vector, vector, 1024, 1024)}
    shapes = (4096, 2048), (128, 1536, 2048), (128, 2048, 768)
    for sample in (sample for sample in SAMPLES if sample.name in FORMATS):
        linear, *experts = (blank_weight(sample, shape) for shape in shapes)
        for tokens in (1, 32, 1024):
            x, index = torch.empty(tokens, 2048).bfloat16(), torch.zeros(tokens, 8, dtype=torch.int32)
            found[f"matmul, {sample.scheme}, {tokens}"] = partial(matmul, x, linear)
            found[f"fused_moe, {sample.scheme}, {tokens}"] = partial(
                fused_moe, x, *experts, index, index.float()
            )
    return found


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


def main() -> None:
    # The tensors are on the CPU. As torch's allocator does on a GPU, malloc must keep what is freed.
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    with stub_driver() as launched, torch.inference_mode():
        work, counts = calls(), {}
        for name, call in work.items():
            before = launched()
            call()
            counts[name] = launched() - before
        rounds = [{name: seconds(call) for name, call in work.items()} for _ in range(ROUNDS)]
    best = {name: min(each[name] for each in rounds) for name in work}
    print(f"{'call, tokens':32}{'us':>8}{'launches':>10}{'bare launches for each':>24}")
    for name, count in counts.items():
        print(f"{name:32}{best[name] * 1e6:8.1f}{count:10}{best[name] / count / best['bare']:24.2f}")


if __name__ == "__main__":
    main()
