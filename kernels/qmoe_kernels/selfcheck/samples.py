"""One weight for each way of decoding, and one call of each op. `qmoe doctor` runs or compiles them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe_kernels.activation import SWIGLU
from qmoe_kernels.ops.coded_matmul import batched_matmul, block_scaled_matmul
from qmoe_kernels.ops.gather_matmul import gather_matmul
from qmoe_kernels.ops.grouped_matmul import grouped_matmul
from qmoe_kernels.ops.masked_matmul import masked_matmul
from qmoe_kernels.ops.matmul import matmul
from qmoe_kernels.ops.quantize import dequantize, quantize_activations, quantize_affine
from qmoe_kernels.protocol.groups import counted_rows
from qmoe_kernels.protocol.operands import BLOCK_SCALED, FP8_GROUP
from qmoe_kernels.protocol.options import Epilogue
from qmoe_kernels.quantizers import quantize
from qmoe_kernels.scale_layout import swizzle_scales
from qmoe_kernels.schemes import FP8_CHANNEL, MXFP4, MXFP8, NVFP4, Scheme
from qmoe_kernels.selfcheck.trials import random_values
from qmoe_kernels.tensor import QuantizedTensor


class Sample(NamedTuple):
    """`inputs` is the activation scheme that the weight declares. `dtype` is the activations'."""

    scheme: str
    inputs: Scheme | None = None
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        return f"{self.scheme} x {self.inputs or str(self.dtype).removeprefix('torch.')}"

    def weight(self, shape: tuple[int, ...], device: torch.device) -> QuantizedTensor:
        values = random_values(shape, self.dtype, device) / shape[-1] ** 0.5
        return replace(quantize(values, self.scheme), input_scheme=self.inputs)


SAMPLES = (
    *map(Sample, ("int4-g64", "int3-g64", "int6-g32", "int8-g128-zp")),
    *map(Sample, ("mxfp4", "nvfp4", "mxfp8", "fp8-block", "float")),
    Sample("int4-g128-sym", dtype=torch.float16),
    Sample("int4-g64", dtype=torch.float32),
    Sample("fp8-block", FP8_GROUP),
    Sample("fp8-channel", FP8_CHANNEL),
    Sample("mxfp8", MXFP8),
    Sample("mxfp4", MXFP4),
    Sample("nvfp4", NVFP4),
)


def _checkered(value: Tensor, row: Tensor, column: Tensor) -> Tensor:
    return value + (row + column) % 2


_CHECKERED = Epilogue(_checkered)


def library_calls(device: torch.device) -> dict[str, Callable[[], Tensor]]:
    """The ops that no layer's own check reaches. They run on the default back end."""
    x = random_values((2, 256, 1024), torch.bfloat16, device)
    affine, blocks = (Sample(name).weight((2, 128, 1024), device) for name in ("int4-g64", "fp8-block"))
    tall = Sample("int4-g64").weight((1024, 128), device)
    floats, turned = (
        Sample("float").weight((2, 128, 1024), device),
        Sample("fp8-block").weight((2, 1024, 128), device),
    )
    offsets, ids = torch.tensor([0, 300, 500], device=device), torch.tensor([1, 0], device=device)
    counts = torch.tensor([3, 150], device=device)
    padded = torch.where(counted_rows(counts, 256)[..., None], x, torch.nan)

    def block_scaled(scheme: Scheme, rows: int) -> Callable[[], Tensor]:
        w = Sample(scheme.name).weight((128, 1024), device)
        outer = 1.0 if w.row_scale is None else w.row_scale[0]

        def call() -> Tensor:
            codes, tiled, row_scale = quantize_activations(x[0, :rows], scheme)
            assert tiled is not None and w.scale is not None
            factor = None if row_scale is None else row_scale * outer
            return block_scaled_matmul(
                codes, w.codes, tiled, swizzle_scales(w.scale), scheme, tensor_scale=factor
            )

        return call

    return {
        "grouped_matmul": lambda: grouped_matmul(x.flatten(0, 1), affine, offsets, ids, epilogue=_CHECKERED),
        "grouped_matmul, float": lambda: grouped_matmul(x.flatten(0, 1), floats, offsets),
        "gather_matmul": lambda: gather_matmul(x[:, :4], affine, ids, ids),
        "masked_matmul": lambda: masked_matmul(padded, affine, counts, epilogue=_CHECKERED),
        "masked_matmul, gated": lambda: masked_matmul(
            padded, blocks, counts, activation=SWIGLU, expected_rows=8
        ),
        "vector-matrix": lambda: matmul(x[0, 0], tall, transpose=False, epilogue=_CHECKERED),
        "matrix-matrix, untransposed": lambda: matmul(x[0], tall, transpose=False),
        "batched_matmul": lambda: batched_matmul(x, blocks),
        "batched_matmul, untransposed": lambda: batched_matmul(x, turned, transpose_b=False),
        "quantize_affine, dequantize": lambda: dequantize(quantize_affine(x[0, :64], "int8-g64")),
        **{
            f"block_scaled_matmul, {each}, {rows} rows": block_scaled(each, rows)
            for each in BLOCK_SCALED
            for rows in (4, 256)
        },
    }
