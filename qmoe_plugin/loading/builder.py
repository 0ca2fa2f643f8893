"""Stored weights -> layers, for both front ends. A rank's share has the values that one rank would hold."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from qmoe_kernels import SWIGLU, Activation, QmoeError, QuantizedTensor, Scheme, quantize
from qmoe_kernels.backends import default_backend
from qmoe_kernels.cpu.stacking import PackedStack
from qmoe_kernels.quantizers.rounding import has_tensor_scale
from qmoe_kernels.schemes import BLOCK_ALIGNMENT, FLOAT, ScaleCode, Shift
from qmoe_kernels.shards import join_rows, layout_of, stack, take_columns, take_rows
from qmoe_layers import ExpertBank, QuantExperts
from qmoe_plugin.checkpoint.stored import StoredExperts, StoredProjection, StoredWeight
from qmoe_plugin.loading.fused import Fused
from qmoe_plugin.loading.recipe import scheme_in


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Put a tensor's name in front of the errors that lack it."""
    try:
        yield
    except QmoeError as error:
        if name in str(error):
            raise
        raise QmoeError(f"{name}: {error}") from None


def split_at_blocks(length: int, block: int, rank: int, ranks: int) -> range:
    """One rank's run of whole blocks. Earlier ranks get the spare blocks; a late one may get none."""
    each, spare = divmod(math.ceil(length / block), ranks)
    start, stop = ((index * each + min(index, spare)) * block for index in (rank, rank + 1))
    return range(min(start, length), min(stop, length))


def _widen(run: range, block: int, length: int) -> range:
    if not block or not run:
        return range(length)
    return range(run.start // block * block, min(length, math.ceil(run.stop / block) * block))


def _within(run: range, outer: range) -> range:
    return range(run.start - outer.start, run.stop - outer.start)


@dataclass(frozen=True)
class Share:
    """What one rank holds of a layer: these intermediate `channels` of the experts at these `places`.

    The layer's expert i is the stored one `placement[i]`.
    """

    stored: StoredExperts
    places: Sequence[int]
    placement: Sequence[int]
    channels: range

    def __bool__(self) -> bool:
        return bool(self.places and self.channels)


@dataclass(frozen=True)
class Builder:
    """Reads weights onto a device.

    Float weights whose names are in `schemes` are quantized on the way; others are cast to `dtype`.
    Quantized weights stay as they are. Those that are `fused` share their tensor-wide scale.
    `offload`, if given, builds experts in place of `banks`.
    """

    device: torch.device
    dtype: torch.dtype
    schemes: Mapping[str, Scheme] = field(default_factory=dict)
    quantize_activations: bool | None = None
    fused: Mapping[str, Fused] = field(default_factory=dict)
    offload: Callable[["Builder", Share], list[ExpertBank]] | None = None

    def scheme_of(self, stored: StoredWeight, name: str | None = None) -> Scheme:
        """The scheme that a weight ends up in. `name` is that of its module, if it is an expert's."""
        if not stored.scheme.is_float:
            return stored.scheme
        return scheme_in(self.schemes, name or stored.name, stored) or FLOAT

    def weight_bytes(self, stored: StoredWeight, name: str | None = None) -> int:
        """About what a weight will take, from its header."""
        if not stored.scheme.is_float:
            return stored.nbytes
        if (scheme := self.scheme_of(stored, name)).is_float:
            return math.prod(stored.shape) * self.dtype.itemsize
        scale = self.dtype.itemsize if scheme.scale_code is ScaleCode.FLOAT else 1
        block = scale + {Shift.OFFSET: scale, Shift.ZERO_POINT: 1}.get(scheme.shift, 0)
        return (
            stored.shape[0] * scheme.row_bytes(stored.shape[1])
            + math.prod(scheme.grid(*stored.shape)) * block
        )

    def share_bytes(self, share: Share) -> int:
        parts, numbers = share.stored.projections, [share.placement[place] for place in share.places]
        whole = sum(
            self.weight_bytes(part.weights[number], part.name) for part in parts for number in numbers
        )
        return whole * len(share.channels) // max(share.stored.down.weights[0].shape[1], 1)

    def quantizes(self, stored: StoredExperts) -> bool:
        """Whether any of these experts' weights ends up quantized."""
        return not all(
            self.scheme_of(w, part.name).is_float for part in stored.projections for w in part.weights
        )

    def weight(
        self,
        stored: StoredWeight,
        rows: range | None = None,
        columns: range | None = None,
        name: str | None = None,
    ) -> QuantizedTensor:
        """A matrix, or part of one."""
        height, width = stored.shape
        rows = range(height) if rows is None else rows
        columns = range(width) if columns is None else columns
        scheme = self.scheme_of(stored, name)
        with naming(stored.name):
            if not stored.scheme.is_float:
                return stored.read(rows, columns).to(self.device)
            if scheme.is_float:
                values = stored.read(rows, columns).codes.to(self.device, self.dtype)
                return quantize(values, FLOAT) if values.numel() else QuantizedTensor.from_float(values)
            # Read whatever shares a scale with this part, so that every split gives the same codes.
            whole = scheme.scale_code is ScaleCode.E4M3 or not scheme.block_n
            read_rows = _widen(rows, 0 if whole else scheme.block_n, height)
            read_columns = _widen(columns, 0 if whole else scheme.block_k, width)
            values, fused = (
                stored.read(read_rows, read_columns).codes.to(self.device),
                self.fused.get(stored.name),
            )
            peak = fused.peak if fused and has_tensor_scale(scheme) else None
            wide = quantize(values, scheme, scale_dtype=values.dtype, peak=peak)
            return take_columns(take_rows(wide, _within(rows, read_rows)), _within(columns, read_columns))

    def share(
        self,
        stored: StoredExperts,
        members: Sequence[int] | None = None,
        rank: int = 0,
        ranks: int = 1,
        placement: Sequence[int] | None = None,
    ) -> Share:
        """One rank's part of each of the experts numbered `members`. The outputs of all `ranks` add up."""
        placement = placement or range(len(stored.down.weights))
        blocks = (self.scheme_of(weight, stored.down.name).block_k for weight in stored.down.weights)
        block = math.lcm(*(size or BLOCK_ALIGNMENT for size in blocks))
        channels = split_at_blocks(stored.down.weights[0].shape[1], block, rank, ranks)
        return Share(stored, range(len(placement)) if members is None else members, placement, channels)

    def experts(
        self,
        stored: StoredExperts,
        activation: Activation = SWIGLU,
        weight_on_input: bool = False,
        **split: Any,
    ) -> QuantExperts:
        """`split` is as for `share`. Experts outside that contribute nothing."""
        share = self.share(stored, **split)
        with naming(stored.name):
            if activation.gated != (stored.gate is not None):
                raise QmoeError(
                    f"the model's experts {'need' if activation.gated else 'have no'} gate projections"
                )
            banks = (self.offload or Builder.banks)(self, share) if share else []
            return_freed_memory()
            return QuantExperts(banks, len(share.placement), activation, weight_on_input)

    def banks(self, held: Share) -> list[ExpertBank]:
        """Resident on the device: one for each format."""
        stored, places, placement, share = held.stored, held.places, held.placement, held.channels
        inward, members = stored.projections[:-1], [placement[place] for place in places]
        if (streamed := self._streamed(held)) is not None:
            return streamed
        loaded = [self._expert(inward, stored.down, number, share) for number in members]
        rows = torch.stack([torch.as_tensor(chosen) for chosen, _ in loaded])
        projections = [
            _fill_input_scales(column) for column in zip(*(parts for _, parts in loaded), strict=True)
        ]
        del loaded
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for position in range(len(members)):
            alike[tuple(layout_of(projection[position]) for projection in projections)].append(position)

        banks = []
        for positions in alike.values():
            *gate_up, down = (stack([projection.pop(at) for at in positions]) for projection in projections)
            biases, channels = self._beside(stored, [members[at] for at in positions], rows[positions], share)
            return_freed_memory()
            numbers = [places[position] for position in positions]
            banks.append(ExpertBank(gate_up, down, *biases, numbers, self.quantize_activations, channels))
        return banks

    def _streamed(self, held: Share) -> list[ExpertBank] | None:
        """On the CPU, pack each expert as it is read: fresh memory for whole stacks costs more than the rest.

        None if the experts turn out to need more than that, as with act-order.
        """
        stored, share = held.stored, held.channels
        if self.device.type != "cpu" or default_backend(self.device) != "cpu":
            return None
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for place in held.places:
            weights = [(part.weights[held.placement[place]], part.name) for part in stored.projections]
            if any(weight.act_order or self.scheme_of(weight, name).is_float for weight, name in weights):
                return None
            alike[tuple(self.scheme_of(*weight) for weight in weights)].append(place)
        banks = []
        for places in alike.values():
            members, stacks = [held.placement[place] for place in places], list[PackedStack]()
            for position, number in enumerate(members):
                *gate_up, down = self._expert(stored.projections[:-1], stored.down, number, share)[1]
                parts = [*join_rows(gate_up), down]
                if any(part.columns is not None for part in parts):
                    return None
                stacks = stacks or [
                    PackedStack(part, len(members), self.quantize_activations) for part in parts
                ]
                if len(parts) != len(stacks) or not all(map(PackedStack.takes, stacks, parts)):
                    return None
                for target, part in zip(stacks, parts, strict=True):
                    target.put(position, part)
            rows = torch.as_tensor(share).expand(len(members), -1)
            *inward, outward = (target.packed for target in stacks)
            biases, channels = self._beside(stored, members, rows, share)
            banks.append(ExpertBank(inward, outward, *biases, places, self.quantize_activations, channels))
        return banks

    def _beside(
        self, stored: StoredExperts, members: Sequence[int], rows: Tensor, share: range
    ) -> tuple[tuple[Tensor | None, Tensor | None], Tensor | None]:
        """A bank's two biases and its `channels`, for experts of which it holds these `rows`."""
        inward, inward_bias, down_bias = stored.projections[:-1], None, None
        if any(projection.bias is not None for projection in inward):
            inward_bias = torch.cat(
                [self._bias(part, members).gather(1, rows.to(self.device)) for part in inward], 1
            )
        if stored.down.bias is not None and share.start == 0:
            down_bias = self._bias(stored.down, members)
        as_stored = all(torch.equal(row, torch.arange(stored.down.weights[0].shape[1])) for row in rows)
        return (inward_bias, down_bias), None if as_stored else rows.to(self.device, torch.int32).contiguous()

    def _expert(
        self, inward: list[StoredProjection], down: StoredProjection, number: int, share: range
    ) -> tuple[range | Tensor, list[QuantizedTensor]]:
        """Which rows of gate and up this rank holds, and its gate, up and down."""
        stored = down.weights[number]
        if stored.act_order:
            whole = self.weight(stored)
            if whole.columns is not None and whole.stored_shape == whole.shape:
                # Reordering gate's and up's rows instead leaves down an ordinary weight, which splits.
                rows = whole.columns[share.start : share.stop].long().cpu()
                parts = [
                    take_rows(self.weight(part.weights[number], name=part.name), rows) for part in inward
                ]
                return rows, [*parts, take_columns(replace(whole, columns=None), share)]
        parts = [self.weight(part.weights[number], share, name=part.name) for part in inward]
        return share, [*parts, self.weight(stored, columns=share, name=down.name)]

    def _bias(self, projection: StoredProjection, members: Sequence[int]) -> Tensor:
        if projection.bias is None:
            return torch.zeros(
                len(members), projection.weights[0].shape[0], device=self.device, dtype=self.dtype
            )
        with naming(projection.bias.name):
            return quantize(projection.bias.read()[list(members)].to(self.device, self.dtype), FLOAT).codes


def _fill_input_scales(weights: Sequence[QuantizedTensor]) -> dict[int, QuantizedTensor]:
    """By position. An expert that calibration never saw gets a zero, which asks for a dynamic scale."""
    if any(weight.input_scale is not None for weight in weights):
        unset = torch.zeros((), dtype=torch.float32, device=weights[0].device)
        weights = [replace(w, input_scale=unset) if w.input_scale is None else w for w in weights]
    return dict(enumerate(weights))


def return_freed_memory() -> None:
    """glibc keeps the holes that a layer's temporaries leave between the weights, and they add up."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
