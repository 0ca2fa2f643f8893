"""Each op in float32, rounded to the activations' dtype once, at the end."""

from collections.abc import Iterator

import torch
from torch import Tensor

from qmoe_kernels.activation import Activation
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.packed import PackedWeight
from qmoe_kernels.reference.inputs import quantize_rows

_CHUNK = 1 << 22


def _project(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    spec, matrix, x = weight.spec, weight.unpack(), x.float()
    if spec.quantize_input and spec.input_scheme is not None:
        x = quantize_rows(x, spec.input_scheme, weight.input_scale).dequantize()
    rows, width = spec.shape
    chunks = torch.arange(rows, device=x.device).split(max(1, _CHUNK // width))
    out = torch.cat([x @ matrix.dequantize_rows(chunk).T for chunk in chunks], dim=1)
    return out if bias is None else out + bias


def _project_expert(x: Tensor, weight: PackedWeight, bias: Tensor | None, expert: int) -> Tensor:
    return _project(x, weight[expert], None if bias is None else bias[expert])


def _is_expert(expert: int, count: int) -> bool:
    if not -1 <= expert <= count:
        raise QmoeError(f"expert id {expert} is out of range for {count} experts")
    return 0 <= expert < count


def groups(offsets: Tensor, expert_ids: Tensor, rows: int, experts: int) -> Iterator[tuple[slice, int]]:
    """The rows and the expert of each group that has both."""
    edges = offsets.tolist()
    for start, stop, expert in zip(edges[:-1], edges[1:], expert_ids.tolist(), strict=True):
        if not 0 <= start <= stop <= rows:
            raise QmoeError(f"offsets {start} and {stop} are out of order or out of range for {rows} rows")
        if _is_expert(expert, experts) and start < stop:
            yield slice(start, stop), expert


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


def fused_moe(
    x: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
    weight_on_input: bool,
    layer_experts: int,
) -> Tensor:
    out = x.new_zeros(len(x), down.shape[1], dtype=torch.float32)
    for expert in top_k_index.unique().tolist():
        if not _is_expert(expert, gate_up.shape[0]):
            continue
        tokens, slots = (top_k_index == expert).nonzero(as_tuple=True)
        share = top_k_weights[tokens, slots, None].float()
        rows = x[tokens] * share if weight_on_input else x[tokens]
        inner = activation(_project_expert(rows, gate_up, gate_up_bias, expert))
        if down.spec.quantize_input:
            # Activations are quantized from their own dtype, and a code depends on the last bit.
            inner = inner.to(x.dtype)
        result = _project_expert(inner, down, down_bias, expert)
        out.index_add_(0, tokens, result if weight_on_input else result * share)
    return out.to(x.dtype)
