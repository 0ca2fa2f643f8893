"""Reading what stays an ordinary parameter or buffer."""

import torch
from torch import Tensor

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.stored import StoredTensor, StoredWeight


def read_values(stored: StoredTensor) -> Tensor:
    values = stored.read()
    if values.isnan().any():
        raise QmoeError(f"{stored.name} holds NaN; the checkpoint is damaged")
    return values


def read_matrix(stored: StoredWeight, dtype: torch.dtype) -> Tensor:
    weight = stored.read()
    return weight.codes.to(dtype) if weight.scheme.is_float else weight.dequantize(dtype)
