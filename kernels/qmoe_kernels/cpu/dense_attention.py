"""One token's attention over keys and values of shape [sequences, heads, tokens, size]."""

import ctypes

import torch
from torch import Tensor

from qmoe_kernels.cpu.host_arguments import Pointer, address, dense
from qmoe_kernels.cpu.library import DTYPES, function
from qmoe_kernels.errors import QmoeError

_attend = function("qmoe_dense_attention", "pppppif")


class _Past(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("keys", "values", "mask")),
        *(
            (name, ctypes.c_int64)
            for name in ("dtype", "sequences", "heads", "capacity", "length", "key_size", "value_size")
        ),
    )


class DenseAttention:
    """One layer's. Its past is described at one address, so a recorded call sees each new step's."""

    def __init__(self) -> None:
        self._past = _Past()
        self._held: tuple[Tensor, ...] = ()

    def hold(self, keys: Tensor, values: Tensor) -> None:
        """These may have room for more tokens than are in use."""
        past, (sequences, heads, capacity, size) = self._past, keys.shape
        shapes = keys.dtype, sequences, heads, size, values.shape[3]
        if getattr(self, "_shapes", shapes) != shapes:
            raise QmoeError(f"keys of shape {list(keys.shape)} do not follow on from the earlier ones")
        self._shapes = shapes
        self._held = keys.contiguous(), dense(values, keys.dtype, (*keys.shape[:3], values.shape[3]))
        past.keys, past.values, past.dtype = *map(address, self._held), DTYPES[keys.dtype]
        past.sequences, past.heads, past.capacity = sequences, heads, capacity
        past.key_size, past.value_size = size, values.shape[3]

    def let_go(self) -> None:
        self._held, self._past.capacity = (), 0

    def use(self, length: int, mask: Tensor | None = None) -> None:
        """The next call attends to the first `length` tokens, where `mask` [sequences, length] allows."""
        self._mask = None if mask is None else dense(mask, torch.bool, (self._past.sequences, length))
        self._past.length, self._past.mask = length, address(self._mask)

    def __call__(
        self, query: Tensor, scale: float | None, key: Tensor | None = None, value: Tensor | None = None
    ) -> Tensor:
        """Each head's queries are adjacent in `query`. Key and value, if given, are the last token's."""
        dtype, sequences, heads, size, width = self._shapes
        group = query.shape[1:-1].numel() // heads
        rows = dense(query.flatten(1, -2), dtype, (sequences, heads * group, size))
        new = [
            None if x is None else dense(x, dtype, (sequences, heads, 1, count))
            for x, count in ((key, size), (value, width))
        ]
        out, scale = rows.new_empty(*query.shape[:-1], width), size**-0.5 if scale is None else scale
        _attend(Pointer.to(self._past), rows.data_ptr(), *map(address, new), out.data_ptr(), group, scale)
        return out
