"""Each op in float32, rounded to the activations' dtype once, at the end."""

import torch
from torch import Tensor

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.packed import PackedWeight
from qmoe_kernels.protocol.backend import row_chunks
from qmoe_kernels.protocol.groups import groups, is_expert
from qmoe_kernels.protocol.operands import Experts
from qmoe_kernels.quantizers.activations import quantize_rows


def _project(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    spec, matrix, x = weight.spec, weight.unpack(), x.float()
    if spec.quantize_activations and spec.input_scheme is not None:
        x = quantize_rows(x, spec.input_scheme, weight.input_scale).dequantize()
    out = torch.cat([x @ matrix.dequantize_rows(chunk).T for chunk in row_chunks(weight)], dim=1)
    return out if bias is None else out + bias


def _project_expert(x: Tensor, weight: PackedWeight, bias: Tensor | None, expert: int) -> Tensor:
    return _project(x, weight[expert], None if bias is None else bias[expert])


def embedding(ids: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    if len(outside := ids[(ids < 0) | (ids >= weight.shape[0])]):
        raise QmoeError(f"token id {int(outside[0])} is out of range for {weight.shape[0]} rows")
    return weight.unpack().dequantize_rows(ids).to(dtype).contiguous()


def matmul(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    return _project(x, weight, bias).to(x.dtype)


def grouped_matmul(
    x: Tensor, weight: PackedWeight, offsets: Tensor, expert_ids: Tensor, bias: Tensor | None
) -> Tensor:
    out = x.new_zeros(len(x), weight.shape[1])
    for rows, expert in groups(offsets, expert_ids, len(x), weight.shape[0]):
        out[rows] = _project_expert(x[rows], weight, bias, expert)
    return out


def fused_moe(x: Tensor, layer: Experts, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    gate_up, down, _, gate_up_bias, down_bias, activation, weight_on_input = layer
    out = x.new_zeros(len(x), down.shape[1], dtype=torch.float32)
    for expert in top_k_index.unique().tolist():
        if not is_expert(expert, gate_up.shape[0]):
            continue
        tokens, slots = (top_k_index == expert).nonzero(as_tuple=True)
        share = top_k_weights[tokens, slots, None].float()
        rows = x[tokens] * share if weight_on_input else x[tokens]
        inner = activation(_project_expert(rows, gate_up, gate_up_bias, expert))
        if down.spec.quantize_activations:
            # Activations are quantized from their own dtype, and a code depends on the last bit.
            inner = inner.to(x.dtype)
        result = _project_expert(inner, down, down_bias, expert)
        out.index_add_(0, tokens, result if weight_on_input else result * share)
    return out.to(x.dtype)
