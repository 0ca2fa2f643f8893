import os
import subprocess
import sys

import pytest


@pytest.fixture
def compiling():
    """Runs Python in a process whose Triton compiles instead of interpreting."""

    def run(*arguments, under=()):
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        return subprocess.run(
            [*under, sys.executable, *arguments], env=environment, capture_output=True, text=True
        )

    return run
