"""`embedding`: dequantize chosen rows of a weight."""

import torch
from torch import Tensor

from qmoe_kernels.backend import get_backend
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.checks import INDEX_DTYPES, check_tensor, check_weight
from qmoe_kernels.ops.library import define
from qmoe_kernels.packed import PackedWeight, Weight, WeightSpec, as_packed
from qmoe_kernels.tensor import FLOAT_DTYPES


def embedding(ids: Tensor, w: Weight, dtype: torch.dtype = torch.float32) -> Tensor:
    """`w[ids]` for ids [...] and w [N, K], as [..., K] in `dtype`."""
    w = as_packed(w)
    check_weight("w", w, "NK")
    check_tensor("ids", ids, ids.shape, w.device, INDEX_DTYPES)
    if dtype not in FLOAT_DTYPES:
        raise QmoeError(f"an embedding gives float32, bfloat16 or float16, not {dtype}")
    rows = _embedding(ids.flatten(), w.operands, w.key, dtype)
    if w.columns is not None:
        ordered = rows.new_zeros(rows.shape[0], w.shape[1] + 1)
        ordered[:, w.columns] = rows
        rows = ordered[:, :-1].contiguous()
    return rows.view(*ids.shape, w.shape[1])


def _kernel(ids: Tensor, operands: list[Tensor], key: str, dtype: torch.dtype) -> Tensor:
    if len(ids) == 0:
        return _fake(ids, operands, key, dtype)
    weight = PackedWeight.from_operands(operands, key)
    return get_backend(weight.spec.backend).embedding(ids, weight, dtype)


def _fake(ids: Tensor, operands: list[Tensor], key: str, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((ids.shape[0], WeightSpec.decode(key).shape[1]), dtype=dtype)


_embedding = define("embedding", _kernel, _fake)
