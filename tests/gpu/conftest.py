import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from qmoe_kernels.triton.launching.launch import INTERPRETED, assuming, target_of


@pytest.fixture
def compiling():
    """Runs Python in a process whose Triton compiles instead of interpreting."""

    def run(*arguments, under=()):
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        return subprocess.run(
            [*under, sys.executable, *arguments], env=environment, capture_output=True, text=True
        )

    return run


@pytest.fixture
def few_processors():
    """So that a persistent block takes several tiles of a small layer."""
    with assuming(replace(target_of(torch.device("cpu" if INTERPRETED else "cuda")), processors=2)):
        yield
