"""A pretended GPU, on which vLLM's own CUDA platform class and GPU model runner work with CPU tensors.

vLLM's kernels do nothing and fresh memory is zero, so this shows control flow: nothing about numbers,
streams or graph capture. `pretend` changes a process for good, and must come before vLLM is imported.
"""

import ctypes
import importlib
import os
import subprocess
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.vllm.cuda import kernels

_M_PERTURB = -6
_NAMES = {80: "NVIDIA A100", 90: "NVIDIA H100", 100: "NVIDIA B200"}


@dataclass
class Card:
    """What `torch.cuda.get_device_properties` gives."""

    major: int = 9
    minor: int = 0
    name: str = _NAMES[90]
    total_memory: int = 80 << 30
    multi_processor_count: int = 132
    warp_size: int = 32
    regs_per_multiprocessor: int = 1 << 16
    max_threads_per_multi_processor: int = 2048
    shared_memory_per_multiprocessor: int = 228 << 10
    is_integrated: bool = False
    shared_memory_per_block_optin: int = 227 << 10
    L2_cache_size: int = 50 << 20


CARD = Card()


def choose_card(sm):
    """Call it before a model is built. vLLM remembers some answers, so call it once in a process."""
    CARD.major, CARD.minor, CARD.name = sm // 10, sm % 10, _NAMES[sm]
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    NonNvmlCudaPlatform.get_device_capability.cache_clear()


def pretend():
    os.environ.update(
        VLLM_PLUGINS="qmoe",
        QMOE_BACKEND="reference",
        HF_HUB_OFFLINE="1",
        FLASHINFER_NO_DOWNLOAD="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        TRANSFORMERS_VERBOSITY="error",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_USE_FLASHINFER_SAMPLER="0",
        # These only save time.
        VLLM_CONFIGURE_LOGGING="0",
        VLLM_DISABLE_COMPILE_CACHE="1",
        VLLM_SPARSE_INDEXER_MAX_LOGITS_MB="1",
    )
    os.environ.pop("TRITON_INTERPRET", None)
    torch.set_num_threads(1)
    _load_driver()
    _pretend_in_torch()
    _install_platform()
    kernels.silence_compiled_ops()
    kernels.silence_libraries()
    _pretend_in_tensors()

    import vllm.plugins
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    vllm.plugins.load_general_plugins()


def zero_fresh_memory():
    """A kernel that does nothing then leaves zeros in its output, which are valid indices too."""
    ctypes.CDLL(None).mallopt(_M_PERTURB, 0xFF)


def allocate_on_the_cpu():
    """For code that names the device "cuda". Dynamo cannot trace through this."""

    def on_the_cpu(make):
        return lambda *args, device=None, **kwargs: make(
            *args,
            **kwargs,
            **({} if device is None else {"device": "cpu" if "cuda" in str(device) else device}),
        )

    for name in ("empty", "zeros", "ones", "full", "arange", "tensor"):
        setattr(torch, name, on_the_cpu(getattr(torch, name)))
    torch.cuda.device = nullcontext


def _load_driver():
    """vLLM's extensions, which hold the schemas of its ops, link to the driver."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("driver.c"), f"{folder}/libcuda.so.1"
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True
        )
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def _pretend_in_torch():
    torch.cuda.get_device_properties = lambda *_, **__: CARD
    torch.cuda.get_device_capability = lambda *_, **__: (CARD.major, CARD.minor)
    torch.cuda.get_device_name = lambda *_, **__: CARD.name
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.accelerator.device_index = nullcontext


def _pretend_in_tensors():
    # Inductor must find torch's own functions as it is imported.
    importlib.import_module("torch._inductor.compile_fx")
    torch.Tensor.is_cuda = property(lambda tensor: not tensor.is_meta)

    def widening(multiply):
        """Only a GPU takes `out_dtype`."""
        return lambda *args, out_dtype=None, **kwargs: (
            multiply(*args, **kwargs)
            if out_dtype is None
            else multiply(*(operand.to(out_dtype) for operand in args), **kwargs)
        )

    torch.mm, torch.bmm, torch.addmm = map(widening, (torch.mm, torch.bmm, torch.addmm))


def _install_platform():
    # With no visible device, vLLM takes Triton as it is, and does not look for its driver.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class PretendedPlatform(NonNvmlCudaPlatform):
        device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
        simple_compile_backend = "eager"

        @classmethod
        def device_count(cls):
            return 8

        @classmethod
        def get_current_memory_usage(cls, device=None):
            return 0

        @classmethod
        def get_device_communicator_cls(cls):
            return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

        is_pin_memory_available = is_current_stream_capturing = staticmethod(lambda: False)
        use_custom_op_collectives = is_integrated_gpu = staticmethod(lambda *_: False)

    vllm.platforms._current_platform = PretendedPlatform()
    import vllm.triton_utils

    del os.environ["CUDA_VISIBLE_DEVICES"]
    # vLLM's stand-ins for streams, events and pinned memory.
    import vllm.v1.worker.cpu.shm

    torch.cuda.Stream.cuda_stream = 0
    PretendedPlatform.import_kernels()
