import pytest

from tests.cpu.conftest import cap_isa, isa, pytest_generate_tests, set_threads  # noqa: F401


def pytest_runtest_setup(item):
    if item.get_closest_marker("engine"):
        from vllm.platforms import current_platform

        if type(current_platform).__name__ != "HostPlatform":
            pytest.skip("another vLLM platform has this machine")
