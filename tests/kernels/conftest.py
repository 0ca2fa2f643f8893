import pytest
import torch

from qmoe_kernels import pack
from qmoe_kernels.backend import BACKENDS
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


@pytest.fixture(params=[*BACKENDS, "cpu-weight-only"])
def target(request, monkeypatch):
    """Without its int8 activations, the CPU is held to the same bounds as the other back ends."""
    if request.param == "cpu-weight-only":
        return Target("cpu", quantize_activations=False)
    if request.param == "cpu":
        monkeypatch.setitem(oracle.TOLERANCE, torch.bfloat16, oracle.INT8_TOLERANCE)
    return Target(request.param)
