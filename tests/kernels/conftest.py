import pytest
import torch

from qmoe_kernels import fused_moe, pack
from qmoe_kernels.backends import BACKENDS
from qmoe_kernels.cpu.layout import product_of
from qmoe_kernels.ops.fused_banks import can_fuse
from qmoe_kernels.ops.fused_moe import is_fusable
from qmoe_kernels.protocol.operands import Bank
from tests.kernels import oracle


class Target:
    """A back end on its device. Triton runs on a GPU if there is one, and in its interpreter otherwise."""

    def __init__(self, backend, quantize_activations=None):
        on_gpu = backend == "triton" and torch.cuda.is_available()
        self.backend, self.device = backend, "cuda" if on_gpu else "cpu"
        self.interpreted = backend == "triton" and not on_gpu
        self.quantize_activations = quantize_activations

    def pack(self, weight):
        return pack(weight.to(self.device), self.backend, self.quantize_activations)

    def __call__(self, op, *args, **kwargs):
        """`op` on this back end. Weights are packed for it, and the result comes back to the CPU."""

        def move(value):
            if isinstance(value, list):
                return [move(item) for item in value]
            if hasattr(value, "scheme"):
                return self.pack(value)
            return value.to(self.device) if isinstance(value, torch.Tensor) else value

        return op(*map(move, args), **{name: move(value) for name, value in kwargs.items()}).cpu()


class Int8Target(Target):
    """The CPU by default. Its bound is wider after a call that multiplied in int8, and until the next."""

    def __init__(self, monkeypatch):
        super().__init__("cpu")
        self.monkeypatch, self.tolerance = monkeypatch, oracle.TOLERANCE[torch.bfloat16]

    def __call__(self, op, *args, **kwargs):
        int8 = op is fused_moe and self.takes_int8(*args[:3])
        tolerance = oracle.INT8_TOLERANCE if int8 else self.tolerance
        self.monkeypatch.setitem(oracle.TOLERANCE, torch.bfloat16, tolerance)
        return super().__call__(op, *args, **kwargs)

    def takes_int8(self, x, gate_up, down):
        *segments, down = map(self.pack, [*(gate_up if isinstance(gate_up, list) else [gate_up]), down])
        products = [product_of(weight.spec, x.dtype) for weight in (*segments, down)]
        is_fused = is_fusable(segments, down) or (not x.requires_grad and can_fuse([Bank(segments, down)]))
        return is_fused and "int8" in products


@pytest.fixture(params=[*BACKENDS, "cpu-weight-only"])
def target(request, monkeypatch):
    """Without its int8 activations, the CPU is held to the same bounds as the other back ends."""
    if request.param == "cpu-weight-only":
        return Target("cpu", quantize_activations=False)
    return Int8Target(monkeypatch) if request.param == "cpu" else Target(request.param)
