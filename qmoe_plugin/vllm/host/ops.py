"""Puts our ops where vLLM's CPU code looks for its own. This runs only in a host worker, never with a GPU."""

from vllm import _cpu_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker.cpu import sampler

from . import batch, memory, sampling


def install() -> None:
    for module in (batch, sampling):
        for name, op in vars(module).items():
            if name.endswith("_cpu"):
                _replace(_cpu_ops, name, op)
    _replace(sampler, "apply_top_k_top_p", sampling.apply_top_k_top_p)
    _replace(worker_utils, "_allocate_kv_cache_buffer", memory.lazy_zeros)
    _replace(RotaryEmbedding, "forward_cpu", RotaryEmbedding.forward_native)
    # On a CPU with AMX, vLLM would repack small weights with an op that this wheel lacks.
    _replace(layer_utils, "check_cpu_sgl_kernel", lambda n, k, dtype: False)


def _replace(owner: object, name: str, replacement: object) -> None:
    getattr(owner, name)  # fails if another vLLM has renamed it
    setattr(owner, name, replacement)
