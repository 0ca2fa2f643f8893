"""The wider set of ops, composed from a back end's basic ones.

On the reference back end these are the ops' definitions. On the CPU they run its C++ kernels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.backend import get_backend
from qmoe_kernels.coded import Coded
from qmoe_kernels.codes import pack_bits
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.groups import expert_of_rows, group_ids
from qmoe_kernels.options import Options
from qmoe_kernels.packed import PackedWeight, pack
from qmoe_kernels.quantizers.rounding import round_blocks
from qmoe_kernels.reference.inputs import quantize_rows
from qmoe_kernels.reference.ops import groups
from qmoe_kernels.schemes import Scheme

_CHUNK = 1 << 22


def _widen(x: Tensor, options: Options) -> Tensor:
    """A basic op rounds to the dtype of x, which must not come before an epilogue or another dtype."""
    return x if options.epilogue is None and options.dtype in (None, x.dtype) else x.float()


def _row_chunks(weight: PackedWeight) -> tuple[Tensor, ...]:
    rows, width = weight.shape
    return torch.arange(rows, device=weight.device).split(max(1, _CHUNK // width))


def _times_rows(x: Tensor, weight: PackedWeight) -> Tensor:
    """`x @ weight` in float32."""
    read = get_backend(weight.spec.backend).embedding
    out = x.new_zeros(len(x), weight.shape[1], dtype=torch.float32)
    for rows in _row_chunks(weight):
        out.addmm_(x[:, rows].float(), read(rows, weight, torch.float32))
    return out


def matmul(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, options: Options, transposed: bool
) -> Tensor:
    if transposed:
        out = _times_rows(x, weight) + (0 if bias is None else bias)
    else:
        out = get_backend(weight.spec.backend).matmul(_widen(x, options), weight, bias)
    return options.finish(out, x.dtype)


def grouped_matmul(
    x: Tensor,
    weight: PackedWeight,
    offsets: Tensor,
    expert_ids: Tensor | None,
    bias: Tensor | None,
    options: Options,
    transposed: bool,
) -> Tensor:
    expert_ids = group_ids(offsets, expert_ids)
    if transposed:
        out = x.new_zeros(len(x), weight.shape[2], dtype=torch.float32)
        for rows, expert in groups(offsets, expert_ids, len(x), weight.shape[0]):
            out[rows] = _times_rows(x[rows], weight[expert])
    else:
        out = get_backend(weight.spec.backend).grouped_matmul(
            _widen(x, options), weight, offsets, expert_ids, bias
        )
    out = options.finish(out, x.dtype)
    if options.epilogue is None:
        return out
    owners = expert_of_rows(len(x), offsets, expert_ids)[:, None]
    return out.masked_fill((owners < 0) | (owners >= weight.shape[0]), 0)


def gather_matmul(
    x: Tensor, weight: PackedWeight, left: Tensor, right: Tensor, options: Options, transposed: bool
) -> Tensor:
    batches, rows, _ = x.shape
    if len(outside := left[(left < -1) | (left >= batches)]):
        raise QmoeError(f"left index {int(outside[0])} is out of range for {batches} batches")
    offsets = torch.arange(len(left) + 1, device=x.device) * rows
    ids = torch.where(left < 0, -1, right)
    out = grouped_matmul(x[left].flatten(0, 1), weight, offsets, ids, None, options, transposed)
    return out.unflatten(0, (len(left), rows))


def coded_matmul(
    a: Coded, b: Coded, schemes: tuple[Scheme, Scheme], width: int, options: Options, backend: str
) -> Tensor:
    """`a @ b.T` for two matrices, or for two batches of them."""
    x = a.as_tensor(schemes[0], width).dequantize()
    weight = pack(b.as_tensor(schemes[1], width), backend)
    if x.ndim == 2:
        return matmul(x, weight, None, options, False)
    batches = torch.arange(len(x), device=x.device)
    return gather_matmul(x, weight, batches, batches, options, False)


def quantize_activations(x: Tensor, scheme: Scheme, input_scale: Tensor | None) -> Coded:
    return Coded.of(quantize_rows(x.float(), scheme, input_scale))


def quantize_affine(
    weight: Tensor, scheme: Scheme, scale: Tensor | None, offset: Tensor | None
) -> list[Tensor]:
    """Rows [R, K] -> codes, and the scales and offsets unless they are given."""
    width, pieces = weight.shape[1], []
    step = max(1, _CHUNK // width)
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        # Repeating the edge leaves a partial group's extremes as they are.
        padded = F.pad(weight[None, rows].float(), (0, -width % scheme.block_k), mode="replicate")[0]
        blocks = padded.unflatten(1, (-1, scheme.block_k))
        if scale is None or offset is None:
            fields = round_blocks(blocks, scheme, weight.dtype)
            codes, found = fields["codes"], [fields["scale"][..., 0], fields["offset"][..., 0]]
        else:
            steps = ((blocks - offset[rows, :, None]) / scale[rows, :, None]).round()
            codes = (
                steps.masked_fill(scale[rows, :, None] == 0, 0).clamp(0, 2**scheme.bits - 1).to(torch.uint8)
            )
            found = []
        pieces.append([pack_bits(codes.flatten(1)[:, :width], scheme.bits), *found])
    return [torch.cat(parts) for parts in zip(*pieces, strict=True)]


def dequantize(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """A weight of shape [E, N, K]."""
    read = get_backend(weight.spec.backend).embedding
    out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    for index, target in enumerate(out):
        matrix = weight[index]
        for rows in _row_chunks(matrix):
            target[rows] = read(rows, matrix, dtype)
    return out
