import functools

import pytest

from tests.vllm.cuda.process import pretended_gpu
from tests.vllm.cuda.sweep import write_model


@pytest.fixture(scope="session")
def on_gpu():
    """`on_gpu(function, ...)` calls it in a fresh process, which sees the pretended GPU."""
    with pretended_gpu() as call:
        yield call


@pytest.fixture(scope="session")
def small(on_gpu, tmp_path_factory):
    """`small(architecture)` gives the folder of a float model, which tests must not change."""

    @functools.cache
    def folder(architecture):
        on_gpu(write_model, path := tmp_path_factory.mktemp(architecture), architecture)
        return path

    return folder
