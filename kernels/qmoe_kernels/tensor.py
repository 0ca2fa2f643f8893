"""The one description of a quantized weight."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qmoe_kernels.codes import decode_elements, decode_scales, unpack_bits
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.schemes import FLOAT, ScaleCode, Scheme, Shift

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TENSOR_FIELDS = ("codes", "scale", "zero", "offset", "row_scale", "input_scale", "columns")

_DEQUANTIZE_CHUNK = 1 << 20


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A weight of shape [..., N, K], laid out the same on every device. Treat it as immutable.

        weight[n, k] = ((decode(code[n, k]) - zero[b]) * scale[b] + offset[b]) * row_scale[n]
        b = (n // block_n, k // block_k)

    Every tensor has the weight's leading axes. Absent terms are `None`.

    Attributes:
        codes: uint8 [..., N, ceil(K * bits / 8)], each row a little-endian bit stream. For the `float`
            scheme, the values themselves.
        scale: one for each block; a float dtype, or uint8 holding E4M3 or E8M0 codes.
        zero: uint8, one for each block. Symmetric schemes store none.
        offset: one for each block, in the dtype of `scale`.
        row_scale: float32 [..., N]. It carries per-channel and tensor-wide scales, so that the rows of
            several projections can be joined and keep their own.
        input_scheme: how the checkpoint declares activations to be quantized, a token being a row:
            `FP8_TENSOR`, `FP8_CHANNEL` (per token), `fp8_block(1, 128)`, `MXFP8`, `MXFP4` or `NVFP4`.
        input_scale: float32 [...], the static tensor-wide multiplier for `FP8_TENSOR` and `NVFP4`
            activations. Where it is absent or zero, each token gets its own.
        columns: int32 [..., stored K]. Stored column j multiplies input `columns[j]`, or nothing for -1.
            It expresses act-order, and shards widened to block edges. Codes and blocks follow stored K.
    """

    scheme: Scheme
    shape: tuple[int, ...]
    codes: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None
    offset: Tensor | None = None
    row_scale: Tensor | None = None
    input_scheme: Scheme | None = None
    input_scale: Tensor | None = None
    columns: Tensor | None = None

    def __post_init__(self) -> None:
        if len(self.shape) < 2:
            raise QmoeError(f"a weight needs the shape [..., N, K], found {list(self.shape)}")
        scheme, (*lead, rows, width) = self.scheme, self.stored_shape
        grid = (*lead, *scheme.grid(rows, width))
        byte, single = (torch.uint8,), (torch.float32,)
        if scheme.is_float:
            self._expect("codes", True, (*lead, rows, width), FLOAT_DTYPES)
        else:
            self._expect("codes", True, (*lead, rows, scheme.row_bytes(width)), byte)
        scale_dtypes = FLOAT_DTYPES if scheme.scale_code is ScaleCode.FLOAT else byte
        self._expect("scale", scheme.scale_code is not ScaleCode.NONE, grid, scale_dtypes)
        self._expect("zero", scheme.shift is Shift.ZERO_POINT, grid, byte)
        self._expect("offset", scheme.shift is Shift.OFFSET, grid, (self.scale_dtype,))
        self._expect("row_scale", self.row_scale is not None, (*lead, rows), single)
        self._expect("input_scale", self.input_scale is not None, tuple(lead), single)
        self._expect("columns", self.columns is not None, (*lead, width), (torch.int32,))

    def _expect(
        self, field: str, wanted: bool, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
    ) -> None:
        found = getattr(self, field)
        if found is None and not wanted:
            return
        if found is None or not wanted or found.shape != shape or found.dtype not in dtypes:
            raise QmoeError(
                f"{self.scheme} weight of shape {list(self.shape)}: expected `{field}` to be "
                + (f"{' or '.join(map(str, dtypes))} {list(shape)}" if wanted else "absent")
                + (", found none" if found is None else f", found {found.dtype} {list(found.shape)}")
            )

    @classmethod
    def from_float(cls, weight: Tensor) -> "QuantizedTensor":
        """The weight as it is, under the `float` scheme."""
        return cls(FLOAT, tuple(weight.shape), weight.detach())

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape that codes and blocks follow: `shape`, unless `columns` changes the width."""
        return self.shape if self.columns is None else (*self.shape[:-1], self.columns.shape[-1])

    @property
    def scale_dtype(self) -> torch.dtype:
        """The dtype of `scale` and `offset`; without a scale, that of `codes`."""
        return (self.codes if self.scale is None else self.scale).dtype

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that are present, by field name."""
        return {name: getattr(self, name) for name in TENSOR_FIELDS if getattr(self, name) is not None}

    def with_tensors(self, tensors: dict[str, Tensor], shape: tuple[int, ...]) -> "QuantizedTensor":
        """A weight of the same schemes that holds other tensors."""
        return replace(self, shape=shape, **tensors)  # type: ignore[arg-type]

    def _map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        tensors = {name: function(tensor) for name, tensor in self.tensors().items()}
        return self.with_tensors(tensors, (*tensors["codes"].shape[:-2], *self.shape[-2:]))

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        if all(tensor.device == device for tensor in self.tensors().values()):
            return self
        return self._map(lambda tensor: tensor.to(device))

    def __getitem__(self, index: int | slice | Tensor | None) -> "QuantizedTensor":
        """Index the first leading axis, as in `experts[3]`. `None` adds one."""
        if len(self.shape) == 2 and index is not None:
            raise QmoeError(f"a weight of shape {list(self.shape)} has no leading axis to index")
        return self._map(lambda tensor: tensor[index])

    def flatten(self) -> "QuantizedTensor":
        """The same weight as [matrices, N, K]."""
        lead = len(self.shape) - 2
        return self._map(lambda tensor: tensor.flatten(0, lead - 1)) if lead else self[None]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The real weight. It is computed in float32, or in float64 if that is asked for."""
        out = torch.empty(self.shape, dtype=dtype, device=self.device)
        if out.numel() == 0:
            return out
        rows, width = self.shape[-2:]
        step = max(1, _DEQUANTIZE_CHUNK // width)
        matrices, work = self.flatten(), torch.promote_types(dtype, torch.float32)
        for index, target in enumerate(out.view(-1, rows, width)):
            matrix = matrices[index]
            for start in range(0, rows, step):
                chunk = torch.arange(start, min(start + step, rows), device=self.device)
                target[start : start + step] = matrix.dequantize_rows(chunk, work)
        return out

    def dequantize_rows(self, rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Rows `rows` [R] of a matrix as [R, K], computed in `dtype`."""
        scheme, width = self.scheme, self.stored_shape[-1]
        block_rows = rows // scheme.block_n if scheme.block_n else torch.zeros_like(rows)

        def spread(per_block: Tensor) -> Tensor:
            wide = per_block.repeat_interleave(scheme.block_k, -1) if scheme.block_k else per_block
            return wide[:, :width].to(dtype)

        values = self.codes[rows]
        if not scheme.is_float:
            values = decode_elements(unpack_bits(values, scheme.bits, width), scheme.element)
        values = values.to(dtype)
        if scheme.shift is Shift.SYMMETRIC:
            values -= 2 ** (scheme.bits - 1)
        if self.zero is not None:
            values -= spread(self.zero[block_rows])
        if self.scale is not None:
            values *= spread(decode_scales(self.scale[block_rows], scheme.scale_code))
        if self.offset is not None:
            values += spread(self.offset[block_rows])
        if self.row_scale is not None:
            values *= self.row_scale[rows, None]
        if self.columns is None:
            return values
        # Padding columns, numbered -1, land in a spare last column.
        ordered = values.new_zeros(len(rows), self.shape[-1] + 1)
        ordered[:, self.columns] = values
        return ordered[:, :-1]
