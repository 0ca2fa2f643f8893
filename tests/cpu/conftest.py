import pytest
import torch

from qmoe_kernels.cpu import library


def _forget_backend():
    for cached in (library.isa, library._library, library._bind):
        getattr(cached, "cache_clear", lambda: None)()


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        foreign = metafunc.config.getoption("--build", None)
        metafunc.parametrize("isa", ["portable"] if foreign else library.supported_isas(), indirect=True)


@pytest.fixture
def cap_isa(monkeypatch):
    def cap(name):
        monkeypatch.setenv("QMOE_CPU_ISA", name)
        _forget_backend()

    monkeypatch.delenv("QMOE_BACKEND", raising=False)
    yield cap
    _forget_backend()


@pytest.fixture
def isa(request, cap_isa):
    """Each instruction set that this CPU has."""
    cap_isa(request.param)
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
