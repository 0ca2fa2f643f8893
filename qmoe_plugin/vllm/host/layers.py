"""vLLM's float layers on our kernels: a call to C++ in place of a string of small torch ops.

Subclasses inherit `forward_cpu` even where they compute something else, so those keep their own torch code.
"""

from functools import cached_property

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

from qmoe_kernels import PackedWeight, matmul, pack
from qmoe_kernels.cpu import host_ops
from qmoe_plugin.vllm import compat


def rms_norm(layer: RMSNorm, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    weight = layer.weight if layer.has_weight else None
    if type(layer).forward_native is not RMSNorm.forward_native or layer.variance_size_override is not None:
        return layer.forward_native(x, residual)
    return _normalize(layer, x, weight, residual, centered=False)


def gemma_rms_norm(
    layer: GemmaRMSNorm, x: Tensor, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    if type(layer).forward_native is not GemmaRMSNorm.forward_native:
        return layer.forward_native(x, residual)
    return _normalize(layer, x, layer.weight, residual, centered=True)


def _normalize(
    layer: RMSNorm | GemmaRMSNorm, x: Tensor, weight: Tensor | None, residual: Tensor | None, centered: bool
) -> Tensor | tuple[Tensor, Tensor]:
    if (weight is not None and weight.dtype is not x.dtype) or (
        residual is not None and (residual.dtype is not x.dtype or not residual.is_contiguous())
    ):
        return layer.forward_native(x, residual)
    out = host_ops.rms_norm(x, weight, layer.variance_epsilon, residual, centered)
    return out if residual is None else (out, residual)


def rotary_embedding(
    layer: RotaryEmbedding, positions: Tensor, query: Tensor, key: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    if type(layer).forward_native is not RotaryEmbedding.forward_native or positions.ndim != 1:
        return layer.forward_native(positions, query, key)
    table = compat.rotary_table(layer, query)
    for x in (query,) if key is None else (query, key):
        host_ops.rotate(x, positions, table, layer.head_size, interleaved=not layer.is_neox_style)
    return query, key


def packed_view(weight: Tensor, transposed: bool = False) -> PackedWeight:
    """A float parameter as our ops take it. This copies nothing, and follows a reload that moves it."""
    address, packed = vars(weight).get("_packed_view", (None, None))
    if address != weight.data_ptr():
        packed = pack(weight.detach().mT if transposed else weight.detach())
        vars(weight)["_packed_view"] = weight.data_ptr(), packed
    return packed


def linear(layer: torch.nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's 16-bit matmuls are slow on a CPU without instructions for them."""
    return matmul(x, packed_view(weight), bias)


def prepare_linear(layer: torch.nn.Module, remove_weight: bool) -> None:
    """On some CPUs vLLM would repack a convolution's filters, with an op that this wheel lacks."""
    if layer.weight.ndim == 2:
        dispatch_cpu_unquantized_gemm(layer, remove_weight)


class HostRouter(compat.OwnRouting, CPURouter):
    """vLLM's CPU router works in the logits' precision, and ignores the bias of a softmax router."""

    @cached_property
    def _kernel(self) -> host_ops.Router | None:
        if self.custom_routing_function is not None or self.scoring_func not in ("softmax", "sigmoid"):
            return None
        # As on a GPU, a plain top-k router leaves the scaling to the model.
        scales = self.use_grouped_topk or self.e_score_correction_bias is not None
        return host_ops.Router(
            self.top_k,
            self.scoring_func == "sigmoid",
            self.renormalize,
            self.routed_scaling_factor if scales else 1.0,
            *((self.num_expert_group, self.topk_group) if self.use_grouped_topk else ()),
        )

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor] | None:
        return None if self._kernel is None else self._kernel(logits, self.e_score_correction_bias)
