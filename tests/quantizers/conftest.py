import pytest


@pytest.fixture(params=["cpu", "reference"])
def backend(request, monkeypatch):
    """Runs a test on the C++ loops, and on the torch loops that other devices use."""
    monkeypatch.setenv("QMOE_BACKEND", request.param)
