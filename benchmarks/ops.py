"""Every op and layer on the CPU, through the interface that users call, beside torch in float32.

    OMP_NUM_THREADS=1 python benchmarks/ops.py [--only TEXT]

Calls take turns, and each figure is the least CPU time of a call, its Python included.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import qmoe_kernels as ops
from qmoe_kernels import SWIGLU, pack, quantize
from qmoe_layers import ExpertBank, QuantEmbedding, QuantExperts, QuantLinear

SCHEMES = ("int4-g64", "int3-g64", "int8-g64", "mxfp4", "nvfp4", "fp8-block", "mxfp8")
EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 32, 8, 1024, 512

Call = Callable[[], object]
Row = tuple[str, Call, dict[str, Call]]
"""A name, our call, and the calls to put beside it."""


def random(*shape: int) -> Tensor:
    return (torch.randn(shape) * shape[-1] ** -0.5).bfloat16()


def matmuls(size: int) -> Iterator[Row]:
    values = random(size, size)
    floats = values.float()
    for scheme in SCHEMES:
        weight = quantize(values, scheme)
        packed, linear = pack(weight), QuantLinear.from_quantized(weight)
        for rows in (1, 256):
            x, name = random(rows, size), f"{scheme}, {rows} x {size} x {size}"
            forward = partial(ops.matmul, x, packed)
            beside = {"float32": partial(torch.mm, x.float(), floats.T)}
            yield f"x @ w.T, {name}", forward, beside
            backward = {"float32": partial(torch.mm, x.float(), floats), "x @ w.T": forward}
            yield f"x @ w, {name}", partial(ops.matmul, x, packed, transpose=False), backward
            if scheme == SCHEMES[0]:
                yield f"QuantLinear, {name}", partial(linear, x), beside
            elif scheme == "fp8-block":
                yield f"batched_matmul, {name}", partial(ops.batched_matmul, x[None], weight[None]), beside
            elif not scheme.startswith("int"):
                a, b = (ops.quantize_activations(operand, scheme) for operand in (x, values))
                call = partial(ops.block_scaled_matmul, a.codes, b.codes, a.scales, b.scales, scheme)
                yield f"block_scaled_matmul, {name}", call, beside
        name = f"{scheme}, {size} x {size}"
        copies = {"clone": floats.clone, "copy_": partial(torch.empty_like(floats).copy_, floats)}
        yield f"dequantize, {name}", partial(ops.dequantize, packed), copies
        yield f"pack, {name}", partial(pack, weight), {"clone": weight.codes.clone}
    table, ids = QuantEmbedding.from_quantized(quantize(values, "int8-g64")), torch.randint(size, (256,))
    yield (
        f"QuantEmbedding, 256 of {size} x {size}",
        partial(table, ids),
        {"float32": partial(floats.__getitem__, ids)},
    )


def in_torch(x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, shares: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    for expert in index.unique().tolist():
        tokens, slots = (index == expert).nonzero(as_tuple=True)
        result = SWIGLU(x[tokens] @ gate_up[expert].T) @ down[expert].T
        out.index_add_(0, tokens, result * shares[tokens, slots, None])
    return out


def train(layer: QuantExperts, x: Tensor, index: Tensor, shares: Tensor) -> None:
    x, shares = x.detach().requires_grad_(), shares.detach().requires_grad_()
    with torch.enable_grad():
        layer(x, index, shares).backward(x.detach())


def experts() -> Iterator[Row]:
    """Granite's. The mixed schemes have the same width, so that only the mixing is timed."""
    gate_up, down = random(EXPERTS, 2 * INTERMEDIATE, HIDDEN), random(EXPERTS, HIDDEN, INTERMEDIATE)
    kinds, floats = ("int4-g64", "int4-g64-sym", "int4-g64-zp", "int4-g128"), (gate_up.float(), down.float())
    fused = QuantExperts.from_float(gate_up, down, kinds[0])
    halves = [quantize(half, kind) for half, kind in zip(gate_up.chunk(2, 1), kinds, strict=False)]
    split = QuantExperts.from_quantized(halves, quantize(down, kinds[0]))
    banks = [
        ExpertBank(quantize(gate_up[i::4], kind), quantize(down[i::4], kind), members=range(i, EXPERTS, 4))
        for i, kind in enumerate(kinds)
    ]
    mixed, stack = QuantExperts(banks, EXPERTS), fused.banks[0].weights[0][0]
    for tokens in (1, 256):
        x, (shares, index) = random(tokens, HIDDEN), torch.rand(tokens, EXPERTS).topk(TOP_K)
        beside = {"fused": partial(fused, x, index, shares)}
        loop = {"float32": partial(in_torch, x.float(), *floats, index, shares)}
        yield f"experts, {tokens} tokens", beside["fused"], loop
        yield f"experts whose gate and up differ, {tokens} tokens", partial(split, x, index, shares), beside
        yield f"experts of four schemes, {tokens} tokens", partial(mixed, x, index, shares), beside
        yield (
            f"experts forward and backward, {tokens} tokens",
            partial(train, fused, x, index, shares),
            beside,
        )

        batches, chosen = random(TOP_K, tokens, HIDDEN), torch.arange(TOP_K)
        beside = {"float32": partial(torch.bmm, batches.float(), floats[0][:TOP_K].mT)}
        name, offsets = f"{TOP_K} experts x {tokens} rows", torch.arange(TOP_K + 1) * tokens
        grouped = partial(ops.grouped_matmul, batches.flatten(0, 1), stack, offsets, chosen)
        yield f"grouped_matmul, {name}", grouped, beside
        yield f"gather_matmul, {name}", partial(ops.gather_matmul, batches, stack, chosen, chosen), beside


def least_seconds(calls: list[Call], seconds: float) -> list[float]:
    """In its turn a call is made twice, so that the second finds the caches as it left them."""
    least, stop, turns = [float("inf")] * len(calls), time.process_time() + seconds, 0
    while (turns := turns + 1) <= 2 or time.process_time() < stop:
        for number, call in enumerate(calls):
            for _ in range(2):
                start = time.process_time()
                call()
                least[number] = min(least[number], time.process_time() - start)
    return least


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="*", default=[""], help="run the rows whose names hold any of these")
    parser.add_argument("--sizes", type=int, nargs="*", default=[1024, 4096])
    parser.add_argument("--seconds", type=float, default=0.1, help="for each row")
    options = parser.parse_args()
    print("| call | ms | its time over that of |\n|---|--:|---|")
    for rows in (*map(matmuls, options.sizes), experts()):
        for name, call, beside in rows:
            if any(text in name for text in options.only):
                ours, *others = least_seconds([call, *beside.values()], options.seconds)
                ratios = ", ".join(f"{key} {ours / x:.2f}" for key, x in zip(beside, others, strict=True))
                print(f"| {name} | {ours * 1e3:.3g} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
