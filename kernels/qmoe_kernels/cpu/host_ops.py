"""What a transformer needs between its matmuls, for serving on the CPU: the kernels of csrc/host.

These run hundreds of times a token, so they are plain functions and not `torch.library` ops.
"""

import ctypes
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qmoe_kernels.cpu.host_arguments import address, dense, matrix
from qmoe_kernels.cpu.library import DTYPES, function
from qmoe_kernels.errors import QmoeError

TILE = 16
"""A cache block holds a multiple of this many tokens."""

_paged_attention = function("qmoe_paged_attention", "pppipipip")
_latent_attention = function("qmoe_latent_attention", "pppppif")
_rms_norm = function("qmoe_rms_norm", "ippppiif")
_centered_rms_norm = function("qmoe_centered_rms_norm", "ippppiif")
_gated_rms_norm = function("qmoe_gated_rms_norm", "ppppiiif")
_row_means = function("qmoe_row_means", "piip")
_rotate = function("qmoe_rotate", "ipiiiippiii")
_route = function("qmoe_route", "ippppiiiiiiif")
_truncate = function("qmoe_truncate", "piiipp")
_sample = function("qmoe_sample", "ipiiipppp")


def _fields(**types: type) -> list[tuple[str, type]]:
    return list(types.items())


_int, _pointer, _float = ctypes.c_int64, ctypes.c_void_p, ctypes.c_float


class _Batch(ctypes.Structure):
    _fields_ = _fields(
        tokens=_int, sequences=_int, table_width=_int,
        query_starts=_pointer, lengths=_pointer, block_table=_pointer, slots=_pointer,
    )  # fmt: skip


class _Layer(ctypes.Structure):
    _fields_ = _fields(
        dtype=_int, heads=_int, kv_heads=_int, head_size=_int,
        cache=_pointer, blocks=_int, block_stride=_int, block_size=_int, window=_int,
        alibi_slopes=_pointer, sinks=_pointer, sink_dtype=_int, scale=_float, softcap=_float,
    )  # fmt: skip


class PagedBatch:
    """The current step's sequences. They stay at one address, so a recorded call sees each new step's."""

    def __init__(self) -> None:
        self._struct = _Batch()
        self.address = ctypes.addressof(self._struct)

    def set(self, query_starts: Tensor, lengths: Tensor, block_table: Tensor, slots: Tensor) -> Self:
        """Sequence `s` has `lengths[s]` tokens, in the blocks `block_table[s]`.

        The last of them are the batch's tokens `query_starts[s]:query_starts[s + 1]`. Token `t` is cached at
        `slots[t]`, unless that is negative.
        """
        self.tokens, sequences, width = slots.shape[0], lengths.shape[0], block_table.shape[1]
        self.query_starts, self.lengths, self.block_table, self.slots = tensors = (
            dense(query_starts, torch.int32, (sequences + 1,)),
            dense(lengths, torch.int32, (sequences,)),
            dense(block_table, torch.int32, (sequences, width)),
            dense(slots, torch.int64, (self.tokens,)),
        )
        _Batch.__init__(self._struct, self.tokens, sequences, width, *map(address, tensors))
        return self

    def part(self, first: int, end: int) -> "PagedBatch":
        """The sequences `first:end`, as a batch of their own."""
        starts = self.query_starts[first : end + 1]
        slots = self.slots[int(starts[0]) : int(starts[-1])]
        return PagedBatch().set(
            starts - starts[0], self.lengths[first:end], self.block_table[first:end], slots
        )


class PagedAttention:
    """One layer's causal attention over `cache` [blocks, kv_heads, block_size, 2 * head_size].

    The order of values inside a block is the kernel's own. A query sees the last `window` tokens, itself
    included. `sinks` and `alibi_slopes` have an entry for each head, and are read on every call.
    """

    def __init__(
        self,
        cache: Tensor,
        heads: int,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        blocks, kv_heads, block_size, width = cache.shape
        if heads % kv_heads or block_size % TILE or not cache[0].is_contiguous():
            raise QmoeError(
                f"a cache of shape {list(cache.shape)} does not suit {heads} heads: its heads must divide "
                f"them, and its blocks be contiguous and hold a multiple of {TILE} tokens"
            )
        self.cache = cache
        self._query_shape, self._key_shape = (heads, width // 2), (kv_heads, width // 2)
        self._slopes = None if alibi_slopes is None else dense(alibi_slopes, torch.float32, (heads,))
        self._sinks = None if sinks is None else dense(sinks, sinks.dtype, (heads,))
        self._struct = _Layer(
            DTYPES[cache.dtype], heads, kv_heads, width // 2,
            cache.data_ptr(), blocks, cache.stride(0), block_size, window or 0,
            address(self._slopes), None, 0, scale, softcap or 0,
        )  # fmt: skip

    def __call__(
        self, query: Tensor, key: Tensor | None, value: Tensor | None, batch: PagedBatch, out: Tensor
    ) -> None:
        """Caches key and value [tokens, kv_heads, head_size] if given. out has the shape of query."""
        dtype, shape = self.cache.dtype, (batch.tokens, *self._query_shape)
        if out.shape != shape or out.dtype is not dtype or not out.is_contiguous():
            raise QmoeError(f"attention writes to a contiguous {dtype} tensor of shape {list(shape)}")
        if self._sinks is not None:  # Reloading weights may move a parameter.
            self._struct.sinks, self._struct.sink_dtype = self._sinks.data_ptr(), DTYPES[self._sinks.dtype]
        query = _token_rows(query, dtype, shape)
        appended: tuple[int | None, ...] = (None, 0, None, 0)
        if key is not None and value is not None:
            shape = (batch.tokens, *self._key_shape)
            key, value = _token_rows(key, dtype, shape), _token_rows(value, dtype, shape)
            appended = (key.data_ptr(), key.stride(0), value.data_ptr(), value.stride(0))
        layer = ctypes.addressof(self._struct)
        _paged_attention(layer, batch.address, query.data_ptr(), query.stride(0), *appended, out.data_ptr())


def _token_rows(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """As `dense`, but tokens may lie apart, as in a slice of a fused projection."""
    if tensor.dtype is dtype and tensor.shape == shape and tensor.stride()[1:] == (shape[2], 1):
        return tensor
    return dense(tensor, dtype, shape)


def latent_attention(
    query: Tensor, key: Tensor, cache: Tensor, batch: PagedBatch, scale: float, value_size: int
) -> Tensor:
    """Causal attention of query [tokens, heads, size] over cache [blocks, block_size, size], as MLA has it.

    `key` [tokens, size] is cached first. All heads share it, and its first `value_size` values are the value.
    """
    heads, (blocks, block_size, size) = query.shape[1], cache.shape
    if not 0 < value_size <= size or not block_size:
        raise QmoeError(f"a cache of shape {list(cache.shape)} does not hold values of size {value_size}")
    out = query.new_empty(batch.tokens, heads, value_size)
    _latent_attention(
        batch.address,
        matrix(cache, (blocks, block_size, size), written=True),
        matrix(query, (batch.tokens, heads, size)),
        matrix(key, (batch.tokens, size)),
        matrix(out, out.shape),
        heads,
        scale,
    )
    return out


def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, residual: Tensor | None = None, centered: bool = False
) -> Tensor:
    """Normalizes the last axis of x. With a residual, adds x to it in place and normalizes that sum.

    A weight that is `centered` on zero stands for `1 + weight`.
    """
    x, dtype, size = x.contiguous(), x.dtype, x.shape[-1]
    if weight is not None:
        weight = dense(weight, dtype, (size,))
    if residual is not None and dense(residual, dtype, x.shape) is not residual:
        raise QmoeError(f"a residual must be a contiguous {dtype} tensor, as it is updated in place")
    out = torch.empty_like(x)
    addresses = x.data_ptr(), address(residual), address(weight), out.data_ptr()
    (_centered_rms_norm if centered else _rms_norm)(
        DTYPES[dtype], *addresses, x.numel() // size, size, epsilon
    )
    return out


def row_means(x: Tensor) -> Tensor:
    """`x.mean(-1, keepdim=True)`, in float32."""
    x = dense(x, torch.float32, x.shape)
    out = x.new_empty(*x.shape[:-1], 1)
    _row_means(x.data_ptr(), out.numel(), x.shape[-1], out.data_ptr())
    return out


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, size: int, epsilon: float, gate_first: bool, silu: bool = True
) -> Tensor:
    """Normalizes each `size` values of x [tokens, ...], and multiplies by the SiLU or the sigmoid of `gate`.

    `weight` covers one such group, or all of a token's.
    """
    width = x.shape[1:].numel()
    if size < 1 or width % size or len(weight) not in (size, width):
        raise QmoeError(f"cannot normalize {list(x.shape)} in groups of {size} with {len(weight)} weights")
    out = x.new_empty(x.shape)
    tensors = (
        matrix(x, x.shape),
        matrix(gate, x.shape),
        matrix(weight, weight.shape[:1]),
        matrix(out, x.shape),
    )
    _gated_rms_norm(*tensors, size, gate_first, silu, epsilon)
    return out


def rotate(x: Tensor, positions: Tensor, table: Tensor, head_size: int, interleaved: bool) -> None:
    """Rotary embedding in place, on x [tokens, heads * head_size] or [tokens, heads, head_size].

    `table[position]` is the cosines and then the sines. Elements of a head beyond its width stay as they are.
    """
    shape, strides, (rows, width) = tuple(x.shape), x.stride(), table.shape
    if len(shape) == 2 and shape[1] % head_size == 0:
        shape, strides = (shape[0], shape[1] // head_size, head_size), (strides[0], head_size, strides[1])
    if shape[2:] != (head_size,) or strides[2] != 1 or width > head_size or width % 2:
        raise QmoeError(
            f"cannot rotate {width} of every {head_size} adjacent values in shape {list(x.shape)}"
        )
    positions, table = dense(positions, torch.int64, shape[:1]), dense(table, x.dtype, (rows, width))
    layout = shape[0], strides[0], shape[1], strides[1]
    _rotate(
        DTYPES[x.dtype],
        x.data_ptr(),
        *layout,
        positions.data_ptr(),
        table.data_ptr(),
        rows,
        width,
        interleaved,
    )


@dataclass(frozen=True)
class Router:
    """Top-k of softmax or sigmoid scores, among the experts of the `top_groups` best of `groups` groups."""

    top_k: int
    sigmoid: bool = False
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Float32 weights and int32 ids [tokens, top_k]. `bias` steers the choice but not the weights."""
        logits, (tokens, experts) = logits.contiguous(), logits.shape
        if experts % self.groups or not 0 < self.top_k <= experts // self.groups * min(
            self.top_groups, self.groups
        ):
            raise QmoeError(f"{self} cannot choose among {experts} experts")
        if bias is not None:
            bias = dense(bias, torch.float32, (experts,))
        weights = torch.empty(tokens, self.top_k, dtype=torch.float32)
        ids = torch.empty(tokens, self.top_k, dtype=torch.int32)
        _route(
            DTYPES[logits.dtype], logits.data_ptr(), address(bias), weights.data_ptr(), ids.data_ptr(),
            tokens, experts, self.top_k, self.groups, self.top_groups,
            self.sigmoid, self.renormalize, self.scale,
        )  # fmt: skip
        return weights, ids


def truncate(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    """Sets all but each row's top k to -inf, keeping ties, and then all but the top p of those."""
    rows, vocabulary = logits.shape
    if logits.dtype is not torch.float32 or logits.stride(1) != 1:
        raise QmoeError("logits are truncated in place, so they must be float32 with adjacent values")
    k = None if k is None else dense(k, torch.int32, (rows,))
    p = None if p is None else dense(p, torch.float32, (rows,))
    _truncate(logits.data_ptr(), rows, logits.stride(0), vocabulary, address(k), address(p))


def sample(logits: Tensor, greedy: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Draws from each row's softmax as its seed and position decide, or takes its first maximum."""
    rows, vocabulary = logits.shape
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    tokens = torch.empty(rows, dtype=torch.int64)
    by_row = (
        dense(greedy, torch.bool, (rows,)),
        *(dense(t, torch.int64, (rows,)) for t in (seeds, positions)),
    )
    _sample(
        DTYPES[logits.dtype],
        logits.data_ptr(),
        rows,
        logits.stride(0),
        vocabulary,
        *map(address, by_row),
        tokens.data_ptr(),
    )
    return tokens
