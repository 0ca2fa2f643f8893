"""The C++ tests again: under sanitizers, with AVX-512 emulated, and cross-compiled for ARM under qemu."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cpu.foreign import BUILDS

TESTS = [
    "tests/cpu/test_kernels.py",
    "tests/cpu/test_fused_layers.py",
    "tests/cpu/test_transposed.py",
    "tests/cpu/test_narrow_inputs.py",
    "tests/cpu/test_uneven_inputs.py",
    "tests/cpu/test_small_ops.py",
    "tests/host/test_attention.py",
    "tests/host/test_dense_attention.py",
    "tests/host/test_latent_attention.py",
    "tests/host/test_ops.py",
    "tests/host/test_recurrence.py",
    "tests/host/test_sampling.py",
    "tests/host/test_screen.py",
    "tests/quantizers/test_rounding.py",
    "tests/quantizers/test_search.py",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDS)
def test_build(name):
    if missing := BUILDS[name].missing():
        pytest.skip(f"needs {' and '.join(missing)}")
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "tests.cpu.foreign", "--build", name, *TESTS]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 0
