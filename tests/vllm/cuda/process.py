"""Running a function on the pretended GPU: in a fork of one process that has imported vLLM."""

import gc
import importlib
import multiprocessing
import os
import pickle
import resource
import signal
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import psutil

from tests.vllm.cuda import device

_PRELOADED = (
    "vllm.engine.arg_utils",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.model_executor.models.qwen3_moe",
    "transformers.modeling_utils",
    "qmoe_plugin.vllm.loading.loader",
)


class Failure(Exception):
    """An error in a fork. Its note is the traceback."""


def prepare():
    gc.disable()
    device.pretend()
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()


def _limit_memory():
    """A config whose sizes go by unknown keys would otherwise build a model at full size."""
    limit = psutil.Process().memory_info().data + (4 << 30)
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def forked(function, *args, **kwargs):
    """`function(*args, **kwargs)`, in a process of its own. This one must have been prepared."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(600)
            _limit_memory()
            try:
                answer = function(*args, **kwargs)
            except BaseException as error:
                answer = Failure(f"{type(error).__name__}: {error}")
                answer.add_note(traceback.format_exc())
            with open(writing, "wb") as pipe:
                pickle.dump(answer, pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        data = pipe.read()
    status = os.waitpid(child, 0)[1]
    answer = pickle.loads(data) if data else Failure(f"the process ended with the status {status}")
    if isinstance(answer, Failure):
        raise answer
    return answer


@contextmanager
def pretended_gpu():
    """Gives `forked`, for a process that is not prepared. Functions must be importable."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare) as pool:
        # Small blocks that glibc keeps at hand would escape `zero_fresh_memory`.
        with patch.dict(os.environ, GLIBC_TUNABLES="glibc.malloc.tcache_count=0"):
            pool.submit(int)
        yield lambda function, *args, **kwargs: pool.submit(forked, function, *args, **kwargs).result()
