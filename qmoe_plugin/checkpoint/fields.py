"""Matrices of small integers: packed into words along one axis or the other, or one to an element."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qmoe_kernels import QmoeError
from qmoe_kernels.codes import pack_bits, unpack_bits
from qmoe_plugin.checkpoint.raw import RawTensor

WORD_RUN = 32
"""This many fields of any width fill whole words."""
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""From the low bits up, a word holds fields 0, 2, 4, 6, 1, 3, 5, 7. This is the inverse."""


def as_slice(run: range) -> slice:
    return slice(run.start, run.stop, run.step)


def word_count(fields: int, bits: int, word_bytes: int = 4) -> int:
    return -(-fields * bits // (8 * word_bytes))


def read_streams(words: RawTensor, bits: int, rows: range, fields: range) -> Tensor:
    """The words [R, W] that hold a run of fields in each row. The run starts on a word's edge."""
    size = words.dtype.itemsize
    return words[
        as_slice(rows), word_count(fields.start, bits, size) : word_count(fields.stop, bits, size)
    ].read()


def as_bytes(words: Tensor) -> Tensor:
    # Flat, because an empty matrix may have strides that `view` refuses.
    return words.view(-1).view(torch.uint8).view(len(words), words.shape[1] * words.element_size())


def to_unsigned(stream: Tensor, bits: int, length: int) -> Tensor:
    """Rows of two's-complement fields, with 2^(bits-1) added to each."""
    middle = 2 ** (bits - 1)
    if 8 % bits or length * bits % 8:
        return pack_bits(unpack_bits(stream, bits, length) ^ middle, bits)
    return stream ^ (0xFF // (2**bits - 1) * middle)


@dataclass(frozen=True)
class PackedOutputs:
    """A matrix [N, C] that is packed along N: `words` is int32 [C, ceil(N * bits / 32)].

    Attributes:
        order: where in its word each of the word's fields lies, if not in order.
        one_less: whether 1 was subtracted from every field, as GPTQ does to its zero points.
    """

    words: RawTensor
    bits: int
    order: tuple[int, ...] | None = None
    one_less: bool = False

    def shape_for(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of `words` that holds such a matrix."""
        return columns, word_count(rows, self.bits)

    def read(self, rows: range, columns: range) -> Tensor:
        """uint8 [rows, columns]."""
        if not rows or not columns:
            return torch.empty(len(rows), len(columns), dtype=torch.uint8, device="cpu")
        first = rows.start - rows.start % WORD_RUN
        words = read_streams(self.words, self.bits, columns, range(first, rows.stop))
        whole_fields = 32 % self.bits == 0
        if self.one_less and whole_fields:
            # The writer subtracts from the whole word, so a field of 0 has borrowed from its neighbour.
            words += 0xFFFFFFFF // (2**self.bits - 1)
        fields = unpack_bits(as_bytes(words), self.bits, words.shape[1] * 32 // self.bits)
        if self.one_less and not whole_fields:
            fields = (fields + 1) % 2**self.bits
        if self.order:
            fields = fields.unflatten(1, (-1, len(self.order)))[..., self.order].flatten(1)
        return fields[:, rows.start - first : rows.stop - first].T.contiguous()


@dataclass(frozen=True)
class PackedInputs(PackedOutputs):
    """The same words for a matrix [N, K] that is packed along K: int32 [N, ceil(K * bits / 32)]."""

    def shape_for(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, word_count(columns, self.bits)

    def read(self, rows: range, columns: range) -> Tensor:
        return super().read(columns, rows).T


@dataclass(frozen=True)
class PlainFields:
    """A matrix with one field in each element of `words`, as a whole number of any dtype."""

    words: RawTensor
    bits: int

    def shape_for(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, columns

    def read(self, rows: range, columns: range) -> Tensor:
        """uint8 [rows, columns]. Negative numbers are given in two's complement."""
        values = self.words[as_slice(rows), as_slice(columns)].read().float()
        fits = (values == values.round()) & (values >= -(2**self.bits) / 2) & (values < 2**self.bits)
        if not fits.all():
            raise QmoeError(f"{self.words.name} holds {values[~fits][0]:g}, not a {self.bits}-bit integer")
        return (values.int() % 2**self.bits).to(torch.uint8)


Fields = PackedOutputs | PlainFields
