import os
import tempfile

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

# Triton reads this when it is first imported.
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
    from triton.runtime import interpreter

    # Its overflow checks take much of the interpreter's time, and assert nothing outside debug mode.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
# Tests neither read nor write the user's tuning.
_cache = tempfile.TemporaryDirectory()
os.environ["QMOE_CACHE_DIR"] = _cache.name
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
