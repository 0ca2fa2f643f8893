"""Puts our ops where vLLM's CPU code looks for its own. Only a host worker does this."""

from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.v1.worker.cpu import sampler

from qmoe_plugin.vllm.compat import replace, replace_cpu_ops

from . import batch, experts, families, latent, layers, memory, sampling


def install() -> None:
    ops = {name: op for name, op in (vars(batch) | vars(sampling)).items() if name.endswith("_cpu")}
    replace_cpu_ops(ops, memory.lazy_zeros)
    replace(sampler, "apply_top_k_top_p", sampling.apply_top_k_top_p)
    replace(RMSNorm, "forward_cpu", layers.rms_norm)
    replace(GemmaRMSNorm, "forward_cpu", layers.gemma_rms_norm)
    replace(MLAAttention, "forward", latent.forward)
    replace(RotaryEmbedding, "forward_cpu", layers.rotary_embedding)
    replace(router_factory, "CPURouter", layers.HostRouter)
    replace(layer_utils, "cpu_unquantized_gemm", layers.linear)
    replace(layer_utils, "dispatch_cpu_unquantized_gemm", layers.prepare_linear)
    # On a CPU with AMX, vLLM would repack small weights with an op that this wheel lacks.
    replace(layer_utils, "check_cpu_sgl_kernel", lambda n, k, dtype: False)
    op_registry_oot["UnquantizedFusedMoEMethod"] = experts.FloatMoEMethod
    families.register_models()
