"""Peak resident memory of loading a model into vLLM on the CPU, on top of vLLM's own. Linux only.

python benchmarks/loading_memory.py ibm-granite/granite-3.1-1b-a400m-instruct qmoe-int4-g64
"""

import re
import sys
import tempfile
import time
from pathlib import Path

from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model, get_model_cls


def mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main(model: str, quantization: str) -> None:
    config = EngineArgs(model=model, quantization=quantization).create_engine_config()
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as scratch:
        init_distributed_environment(1, 0, f"file://{scratch}/rendezvous", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        get_model_cls(config.model_config)
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
        before, start = mebibytes("VmRSS"), time.perf_counter()
        loaded = get_model(vllm_config=config)
    weights = sum(parameter.nbytes for parameter in loaded.parameters()) / 2**20
    print(f"loaded in {time.perf_counter() - start:.1f} s; vLLM's own memory {before:.0f} MiB")
    peak, after = (mebibytes(field) - before for field in ("VmHWM", "VmRSS"))
    print(f"weights {weights:.0f} MiB, peak +{peak:.0f} MiB, after +{after:.0f} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
