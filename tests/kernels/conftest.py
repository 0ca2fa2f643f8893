import pytest
import torch

from qmoe_kernels import pack
from qmoe_kernels.backend import BACKENDS


class Target:
    """A back end on its device. Triton runs on a GPU if there is one, and in its interpreter otherwise."""

    def __init__(self, backend):
        on_gpu = backend == "triton" and torch.cuda.is_available()
        self.backend, self.device = backend, "cuda" if on_gpu else "cpu"
        self.interpreted = backend == "triton" and not on_gpu

    def pack(self, weight):
        return pack(weight.to(self.device), self.backend)

    def __call__(self, op, *args, **kwargs):
        """`op` on this back end. Weights are packed for it, and the result comes back to the CPU."""

        def move(value):
            if isinstance(value, list):
                return [move(item) for item in value]
            if hasattr(value, "scheme"):
                return self.pack(value)
            return value.to(self.device) if isinstance(value, torch.Tensor) else value

        return op(*map(move, args), **{name: move(value) for name, value in kwargs.items()}).cpu()


@pytest.fixture(params=BACKENDS)
def target(request):
    return Target(request.param)
