import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("engine"):
        from vllm.platforms import current_platform

        if type(current_platform).__name__ != "HostPlatform":
            pytest.skip("another vLLM platform has this machine")
