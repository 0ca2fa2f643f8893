import pytest
import torch

from qmoe_kernels.backends import BACKENDS


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """Makes each back end the default in turn, and gives its device."""
    monkeypatch.setenv("QMOE_BACKEND", request.param)
    return "cuda" if request.param == "triton" and torch.cuda.is_available() else "cpu"
