"""What a GPU worker does as it starts: configure, load the model and run it for the memory profile."""

import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.vllm.cuda import device

STOCK = {"quantization": None, "moe_backend": "triton"}
"""The flags of the control. vLLM's other MoE back ends compile CUDA code as they load."""

_FLAGS = {
    "quantization": "qmoe",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 2,
    "enforce_eager": True,
    "use_tqdm_on_load": False,
}
# Dynamo and vLLM's splitting of the graph run as on a GPU. Inductor would build C++ for CPU tensors.
_COMPILED = {"mode": 3, "backend": "eager", "cudagraph_mode": "NONE"}


def _stand_in_for_remote_code(folder):
    """A model type that only its publisher's code defines gets a config class that keeps every key."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    if not (file := Path(folder, "config.json")).exists():
        return
    config = json.loads(file.read_text())
    if (kind := config["model_type"]) not in CONFIG_MAPPING and kind not in _CONFIG_REGISTRY:
        parts = {key: PreTrainedConfig for key in config if key.endswith("_config") and "quant" not in key}

        def initialize(self, **keys):
            keys |= {key: PreTrainedConfig(**keys[key]) for key in parts if isinstance(keys.get(key), dict)}
            PreTrainedConfig.__init__(self, **keys)

        remote = type("RemoteConfig", (PreTrainedConfig,), {"model_type": kind, "__init__": initialize})
        globals()["RemoteConfig"] = remote
        AutoConfig.register(kind, remote)


@contextmanager
def configured(folder, sm=90, compiled=False, **flags):
    """Gives vLLM's config, with the process set up as a worker's."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
    from vllm.v1.worker.workspace import init_workspace_manager

    device.choose_card(sm)
    _stand_in_for_remote_code(folder)
    if compiled:
        flags = {"enforce_eager": False, "compilation_config": _COMPILED} | flags
    else:
        torch.compiler.set_stance("force_eager")
        device.allocate_on_the_cpu()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLLM_CACHE_ROOT"] = scratch
        config = EngineArgs(model=str(folder), **_FLAGS | flags).create_engine_config()
        with set_current_vllm_config(config):
            init_worker_distributed_environment(config, 0, f"file://{scratch}/rendezvous", 0, "gloo")
            init_workspace_manager(torch.device("cpu"))
            device.zero_fresh_memory()
            yield config


def start(folder, look=None, **flags):
    """Load, run the profile's batch and one of a single token, and return `look(runner)`."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    with configured(folder, **flags) as config:
        runner = GPUModelRunner(config, torch.device("cpu"))
        runner.load_model()
        with torch.inference_mode():
            runner.profile_run()
            runner._dummy_run(1, skip_attn=True, is_profile=True)
        return look and look(runner)
