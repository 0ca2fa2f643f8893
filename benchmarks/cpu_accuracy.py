"""What the CPU kernels' integer activations cost, beside what bfloat16 costs anyway.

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
from qmoe_kernels import SWIGLU, fused_moe, pack

TOKENS = 4096
HIDDEN, INTERMEDIATE = 2048, 768


def expert_errors(x: Tensor, gate_up: Tensor, down: Tensor, scheme: str) -> str:
    """The relative error of one expert's output, against float64 on the same quantized weights."""
    weights = [qmoe.quantize(weight[None].bfloat16(), scheme) for weight in (gate_up, down)]
    index = torch.zeros(len(x), 1, dtype=torch.int32)

    def in_torch(dtype: torch.dtype) -> Tensor:
        first, second = (weight.dequantize(dtype)[0] for weight in weights)
        return SWIGLU(x.to(dtype) @ first.T) @ second.T

    def ours(allowed: bool | None) -> Tensor:
        return fused_moe(x, *(pack(weight, "cpu", allowed) for weight in weights), index, index + 1.0)

    exact = in_torch(torch.float64)
    outputs = {"default": ours(None), "weight-only": ours(False), "torch bfloat16": in_torch(torch.bfloat16)}
    return ", ".join(f"{name} {(y - exact).norm() / exact.norm():.2%}" for name, y in outputs.items())


def uneven_inputs() -> None:
    """Three outliers in 2048 inputs, or a gain on each channel that the weights make up for."""
    torch.manual_seed(0)
    plain = torch.randn(64, HIDDEN).bfloat16()
    gate_up, down = torch.randn(2 * INTERMEDIATE, HIDDEN) / HIDDEN**0.5, torch.randn(HIDDEN, INTERMEDIATE)
    spiked, blind = plain.clone(), gate_up.clone()
    spiked[:, 5::700], blind[:, 5::700] = 1000 * plain.abs().median(), 0
    massive, gains = plain.clone(), torch.randn(HIDDEN).exp()
    massive[:, 5::700] = 1e9
    for case, x, first in [
        ("no outliers", plain, gate_up),
        ("outliers of 1000 medians", spiked, gate_up),
        ("outliers of 1000 medians, with zero weights", spiked, blind),
        ("outliers of 1e9, with zero weights", massive, blind),
        ("lognormal gains", (plain * gains).bfloat16(), gate_up / gains),
    ]:
        for scheme in ("int4-g64", "int4-g128-sym", "mxfp4", "nvfp4"):
            print(f"{case}, {scheme}: {expert_errors(x, first, down, scheme)}")


@torch.no_grad()
def log_probabilities(
    checkpoint: str, ids: Tensor, backend: str, dtype: torch.dtype, allowed: bool | None = None
) -> Tensor:
    os.environ["QMOE_BACKEND"] = backend
    model = qmoe.from_pretrained(checkpoint, dtype=dtype, device="cpu", quantize_activations=allowed)
    return model(ids).logits.float().log_softmax(-1)


def main(checkpoint: str) -> None:
    uneven_inputs()
    text = topics["objects"] + topics["execmodel"] + topics["types"]  # prose from Python's own manual
    ids = torch.tensor(AutoTokenizer.from_pretrained(checkpoint).encode(text)[:TOKENS]).view(-1, 256)
    exact = log_probabilities(checkpoint, ids, "reference", torch.float32)
    for name, settings in {
        "exact products, bfloat16": ("reference", torch.bfloat16),
        "default, bfloat16": ("cpu", torch.bfloat16),
        "weight-only, bfloat16": ("cpu", torch.bfloat16, False),
        "default, float32": ("cpu", torch.float32),
    }.items():
        divergence = (exact.exp() * (exact - log_probabilities(checkpoint, ids, *settings))).sum(-1).mean()
        print(f"{name}: KL divergence from float32 {divergence:.2e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
