"""Puts our ops where vLLM's CPU code looks for its own. Only a host worker does this."""

from vllm import _cpu_ops
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker.cpu import sampler

from . import batch, experts, layers, memory, sampling


def install() -> None:
    for module in (batch, sampling):
        for name, op in vars(module).items():
            if name.endswith("_cpu"):
                _replace(_cpu_ops, name, op)
    _replace(sampler, "apply_top_k_top_p", sampling.apply_top_k_top_p)
    _replace(worker_utils, "_allocate_kv_cache_buffer", memory.lazy_zeros)
    _replace(RMSNorm, "forward_cpu", layers.rms_norm)
    _replace(RotaryEmbedding, "forward_cpu", layers.rotary_embedding)
    _replace(router_factory, "CPURouter", layers.HostRouter)
    _replace(layer_utils, "cpu_unquantized_gemm", layers.linear)
    # On a CPU with AMX, vLLM would repack small weights with an op that this wheel lacks.
    _replace(layer_utils, "check_cpu_sgl_kernel", lambda n, k, dtype: False)
    op_registry_oot["UnquantizedFusedMoEMethod"] = experts.FloatMoEMethod


def _replace(owner: object, name: str, replacement: object) -> None:
    getattr(owner, name)  # fails if another vLLM has renamed it
    setattr(owner, name, replacement)
