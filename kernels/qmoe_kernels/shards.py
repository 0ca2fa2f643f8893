"""Cutting and joining quantized weights. Nothing here requantizes: every value stays exact."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.codes import pack_bits, unpack_bits
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.schemes import BLOCK_ALIGNMENT, Scheme
from qmoe_kernels.tensor import QuantizedTensor

_BLOCK_FIELDS = ("scale", "zero", "offset")


def _block_tensors(weight: QuantizedTensor) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in weight.tensors().items() if name in _BLOCK_FIELDS}


def _as_index(selection: range | Tensor, device: torch.device) -> Tensor:
    if isinstance(selection, Tensor):
        return selection.to(device, torch.int64)
    return selection.start + selection.step * torch.arange(len(selection), device=device)


def take_rows(weight: QuantizedTensor, rows: range | Tensor) -> QuantizedTensor:
    """The given rows of every matrix. Blocks that the selection cuts become shorter ones."""
    contiguous = isinstance(rows, range) and rows.step == 1
    if contiguous and rows == range(weight.shape[-2]):
        return weight
    block_n = math.gcd(weight.scheme.block_n, rows.start) if isinstance(rows, range) and contiguous else 1
    return _take_rows(weight, _as_index(rows, weight.device), block_n if weight.scheme.block_n else 0)


def _take_rows(weight: QuantizedTensor, index: Tensor, block_n: int) -> QuantizedTensor:
    scheme = weight.scheme
    tensors = {"codes": weight.codes.index_select(-2, index)}
    if weight.row_scale is not None:
        tensors["row_scale"] = weight.row_scale.index_select(-1, index)
    if weight.scale is not None:
        leaders = index[:: block_n or None]
        blocks = (
            leaders // scheme.block_n
            if scheme.block_n
            else leaders.new_zeros(1 if not block_n else len(leaders))
        )
        tensors |= {name: grid.index_select(-2, blocks) for name, grid in _block_tensors(weight).items()}
        scheme = replace(scheme, block_n=block_n)
    shape = (*weight.shape[:-2], len(index), weight.shape[-1])
    return replace(weight, scheme=scheme, shape=shape, **tensors)  # type: ignore[arg-type]


def take_columns(weight: QuantizedTensor, columns: range) -> QuantizedTensor:
    """A run of inputs of every matrix.

    Blocks that the run cuts become narrower ones. Where they would be narrower than kernels allow, the
    shard is widened and the extra columns are masked through `columns`.
    """
    if columns == range(weight.shape[-1]):
        return weight
    if weight.columns is not None:
        return _take_mapped_columns(weight, weight.columns, columns)
    scheme, start, stop = weight.scheme, columns.start, columns.start + len(columns)
    first = start - start % BLOCK_ALIGNMENT if scheme.block_k and columns else start
    tensors = {"codes": _slice_codes(weight, first, stop)}
    if scheme.block_k:
        block_k = math.gcd(scheme.block_k, first) if columns else scheme.block_k
        blocks = _as_index(range(first, stop, block_k), weight.device) // scheme.block_k
        tensors |= {name: grid.index_select(-1, blocks) for name, grid in _block_tensors(weight).items()}
        scheme = replace(scheme, block_k=block_k)
    if first != start:
        inputs = torch.arange(first - start, stop - start, dtype=torch.int32, device=weight.device)
        tensors["columns"] = inputs.clamp(min=-1).expand(*weight.shape[:-2], -1).contiguous()
    shape = (*weight.shape[:-1], len(columns))
    return replace(weight, scheme=scheme, shape=shape, **tensors)  # type: ignore[arg-type]


def _slice_codes(weight: QuantizedTensor, start: int, stop: int) -> Tensor:
    bits = weight.scheme.bits
    if weight.scheme.is_float:
        return weight.codes[..., start:stop].clone()
    if start * bits % 8 == 0 and stop * bits % 8 == 0:
        return weight.codes[..., start * bits // 8 : stop * bits // 8].clone()
    return pack_bits(unpack_bits(weight.codes, bits, stop)[..., start:], bits)


def _take_mapped_columns(weight: QuantizedTensor, inputs: Tensor, columns: range) -> QuantizedTensor:
    if len(weight.shape) > 2:
        raise QmoeError("stacked act-order weights cannot be split by column; split each matrix first")
    scheme, width = weight.scheme, weight.stored_shape[-1]
    kept = ((inputs >= columns.start) & (inputs < columns.stop)).nonzero()[:, 0]
    stored = kept[inputs[kept].argsort()]
    return from_grouped_columns(
        scheme,
        unpack_bits(weight.codes, scheme.bits, width)[:, stored],
        stored // (scheme.block_k or width),
        row_scale=weight.row_scale,
        input_scheme=weight.input_scheme,
        input_scale=weight.input_scale,
        **_block_tensors(weight),
    )


def from_grouped_columns(
    scheme: Scheme, codes: Tensor, groups: Tensor, **fields: Tensor | Scheme | None
) -> QuantizedTensor:
    """A matrix whose input k belongs to the block column `groups[k]`, as in act-order checkpoints.

    `codes` is uint8 [N, K], one code to a byte, in the inputs' order; `fields` are the other attributes
    of `QuantizedTensor`. Columns are stored group by group. Groups of unequal size are padded.
    """
    rows, width = codes.shape
    groups, order = groups.long().sort(stable=True)
    used, counts = groups.unique_consecutive(return_counts=True)
    regular = bool((counts[:-1] == scheme.block_k).all() and (counts[-1:] <= scheme.block_k).all())
    block_k = scheme.block_k if regular else BLOCK_ALIGNMENT
    blocks = (counts + block_k - 1) // max(block_k, 1)
    padding = blocks * block_k - counts
    position = torch.arange(width, device=codes.device) + (padding.cumsum(0) - padding).repeat_interleave(
        counts
    )
    inputs = order.new_full((int(position[-1]) + 1 if width else 0,), -1).index_put_((position,), order)
    sources = used.repeat_interleave(blocks) if block_k else used.new_zeros(1)
    for name in _BLOCK_FIELDS:
        if isinstance(grid := fields.get(name), Tensor):
            fields[name] = grid.index_select(-1, sources)
    in_order = torch.equal(inputs, torch.arange(width, device=codes.device))
    return QuantizedTensor(
        replace(scheme, block_k=block_k),
        (rows, width),
        pack_bits(F.pad(codes, (0, 1))[:, inputs], scheme.bits),
        columns=None if in_order else inputs.int(),
        **fields,  # type: ignore[arg-type]
    )


def layout_of(weight: QuantizedTensor) -> Hashable:
    """Equal for weights that can be stacked."""
    tensors = tuple((name, tensor.dtype, tensor.shape) for name, tensor in weight.tensors().items())
    return weight.scheme, weight.shape, weight.input_scheme, tensors


def stack(weights: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Weights of one layout, along a new first axis."""
    first = weights[0]
    for index, weight in enumerate(weights):
        if layout_of(weight) != layout_of(first):
            raise QmoeError(
                f"cannot stack weight {index} ({weight.scheme} {list(weight.shape)}) "
                f"on weight 0 ({first.scheme} {list(first.shape)}): their layouts differ"
            )
    tensors = {name: torch.stack([getattr(weight, name) for weight in weights]) for name in first.tensors()}
    return first.with_tensors(tensors, (len(weights), *first.shape))


def _can_join(upper: QuantizedTensor, lower: QuantizedTensor) -> bool:
    def traits(weight: QuantizedTensor) -> Hashable:
        dtypes = tuple((name, tensor.dtype) for name, tensor in weight.tensors().items())
        return replace(weight.scheme, block_n=1), weight.input_scheme, dtypes

    shared = [name for name in ("input_scale", "columns") if name in upper.tensors()]
    return traits(upper) == traits(lower) and all(
        torch.equal(getattr(upper, name), getattr(lower, name)) for name in shared
    )


def _join(parts: Sequence[QuantizedTensor]) -> QuantizedTensor:
    if len(parts) == 1:
        return parts[0]
    heights = [part.shape[-2] for part in parts]
    block_n = math.gcd(*(part.scheme.block_n or part.shape[-2] for part in parts), *heights[:-1]) or 1
    parts = [
        part
        if part.scale is None or part.scheme.block_n == block_n
        else _take_rows(part, torch.arange(height, device=part.device), block_n)
        for part, height in zip(parts, heights, strict=True)
    ]
    first = parts[0]
    tensors = {
        name: torch.cat([getattr(part, name) for part in parts], -1 if name == "row_scale" else -2)
        for name in first.tensors()
        if name not in ("input_scale", "columns")
    }
    return first.with_tensors(tensors, (*first.shape[:-2], sum(heights), first.shape[-1]))


def join_rows(parts: Sequence[QuantizedTensor]) -> list[QuantizedTensor]:
    """The rows of `parts`, in order, as the fewest segments: like neighbours become one weight."""
    runs: list[list[QuantizedTensor]] = []
    for part in parts:
        if (part.shape[:-2], part.shape[-1]) != (parts[0].shape[:-2], parts[0].shape[-1]):
            raise QmoeError(f"cannot join the rows of {list(parts[0].shape)} and {list(part.shape)}")
        if runs and _can_join(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [_join(run) for run in runs]
