"""`embedding`: dequantize chosen rows of a weight."""

import torch
from torch import Tensor

from qmoe_kernels.ops.checks import INDEX_DTYPES, check_float_dtype, check_tensor, check_weight
from qmoe_kernels.ops.library import define
from qmoe_kernels.packed import PackedWeight, Weight, WeightSpec, as_packed
from qmoe_kernels.protocol.backend import get_backend


def embedding(ids: Tensor, w: Weight, dtype: torch.dtype = torch.float32) -> Tensor:
    """`w[ids]` for ids [...] and w [N, K], as [..., K] in `dtype`."""
    w = as_packed(w)
    check_weight("w", w, "NK")
    check_tensor("ids", ids, ids.shape, w.device, INDEX_DTYPES)
    check_float_dtype("an embedding", dtype)
    rows = _embedding(ids.flatten(), w.operands, w.key, dtype)
    return restore_columns(rows, w).view(*ids.shape, w.shape[1])


def restore_columns(rows: Tensor, w: PackedWeight) -> Tensor:
    """Rows of `w` as stored -> in the order of its inputs."""
    if w.columns is None:
        return rows
    # Padding columns, numbered -1, land in a spare first column.
    places = (w.columns.long() + 1).unsqueeze(-2).expand(rows.shape)
    return rows.new_zeros(*rows.shape[:-1], w.shape[-1] + 1).scatter(-1, places, rows)[..., 1:].contiguous()


def _kernel(ids: Tensor, operands: list[Tensor], key: str, dtype: torch.dtype) -> Tensor:
    if len(ids) == 0:
        return _fake(ids, operands, key, dtype)
    weight = PackedWeight.from_operands(operands, key)
    return get_backend(weight.spec.backend).embedding(ids, weight, dtype)


def _fake(ids: Tensor, operands: list[Tensor], key: str, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((ids.shape[0], WeightSpec.decode(key).shape[1]), dtype=dtype)


_embedding = define("embedding", _kernel, _fake)
