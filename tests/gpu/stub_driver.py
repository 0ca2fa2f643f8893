"""Triton's real compile and launch path, on CPU tensors, against a driver that runs nothing."""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from pathlib import Path


@contextlib.contextmanager
def stub_driver():
    """Gives a function that counts the launches so far. Triton must not have been imported to interpret."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/libcuda.so.1", Path(__file__).with_name("stub_cuda.c")
        command = ["gcc", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library]
        subprocess.run(command, check=True)
        os.symlink(library, f"{folder}/libcuda.so")
        os.environ["TRITON_LIBCUDA_PATH"] = folder
        launches = ctypes.c_int64.in_dll(ctypes.CDLL(library, ctypes.RTLD_GLOBAL), "launches")

        import triton
        from triton.backends.nvidia.driver import CudaDriver

        from qmoe_kernels.triton.launching.launch import assuming
        from qmoe_kernels.triton.launching.target import TARGETS

        driver = CudaDriver()
        driver.get_current_device, driver.get_current_stream = lambda: 0, lambda _: 0
        driver.get_device_capability = lambda _: (9, 0)
        triton.runtime.driver.set_active(driver)
        with assuming(TARGETS["sm90"]):
            yield lambda: launches.value
