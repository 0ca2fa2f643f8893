"""What the CPU kernels' int16 activations cost, beside what bfloat16 costs anyway.

qmoe convert ibm-granite/granite-3.1-1b-a400m-instruct granite-int4 --recipe int4-g64
python benchmarks/cpu_accuracy.py granite-int4
"""

import os
import sys
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoTokenizer

import qmoe_plugin as qmoe
from qmoe_kernels import matmul

TOKENS = 1024


@torch.no_grad()
def log_probabilities(checkpoint: str, ids: Tensor, backend: str, dtype: torch.dtype) -> Tensor:
    os.environ["QMOE_BACKEND"] = backend
    return qmoe.from_pretrained(checkpoint, dtype=dtype, device="cpu")(ids).logits.float().log_softmax(-1)


def outliers() -> None:
    """Three inputs in 2048 are 1000 times the median. With zero weights they only coarsen the others."""
    torch.manual_seed(0)
    x, weight = torch.randn(64, 2048), torch.randn(256, 2048)
    x[:, 5::700] = 1000 * x.abs().median()
    x = x.bfloat16()
    for case, factor in [("weighted", 1), ("with zero weights", 0)]:
        weight[:, 5::700] *= factor
        for scheme in ("int4-g64", "int8-g128-sym", "nvfp4"):
            quantized = qmoe.quantize(weight, scheme)
            exact = x.double() @ quantized.dequantize(torch.float64).T
            ours, least = (
                (y - exact).norm() / exact.norm() for y in (matmul(x, quantized), exact.bfloat16())
            )
            print(f"outliers {case}, {scheme}: error {ours:.2%}; rounding the exact result {least:.2%}")


def main(checkpoint: str) -> None:
    outliers()
    text = topics["objects"] + topics["execmodel"]  # prose from Python's own manual
    ids = torch.tensor(AutoTokenizer.from_pretrained(checkpoint).encode(text)[:TOKENS]).view(4, -1)
    exact = log_probabilities(checkpoint, ids, "reference", torch.float32)
    for backend, dtype in [("reference", torch.bfloat16), ("cpu", torch.bfloat16), ("cpu", torch.float32)]:
        found = log_probabilities(checkpoint, ids, backend, dtype)
        divergence = (exact.exp() * (exact - found)).sum(-1).mean()
        print(f"{backend} back end in {dtype}: KL divergence from float32 {divergence:.2e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
