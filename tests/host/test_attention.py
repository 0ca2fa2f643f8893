"""Paged attention against float64 attention on whole sequences."""

import itertools

import pytest
import torch

from qmoe_kernels import QmoeError
from qmoe_kernels.cpu.host_ops import PagedAttention, PagedBatch

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def attend(q, k, v, scale, window=None, softcap=None, alibi_slopes=None, sinks=None):
    q, k, v = (t.double().repeat_interleave(q.shape[1] // t.shape[1], 1).transpose(0, 1) for t in (q, k, v))
    length = q.shape[1]
    age = torch.arange(length)[:, None] - torch.arange(length)
    scores = q @ k.mT * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if alibi_slopes is not None:
        scores -= alibi_slopes[:, None, None] * age
    scores[:, (age < 0) | (age >= (window or length))] = -torch.inf
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, length, 1)], -1)
    return (scores.softmax(-1)[..., :length] @ v).transpose(0, 1)


class Sequences:
    """Random sequences over a cache of NaN, in shuffled blocks that lie apart."""

    def __init__(self, lengths, heads=4, kv_heads=2, size=32, block_size=16, dtype=torch.float32, **options):
        width = -(-max(lengths) // block_size)
        blocks = len(lengths) * width
        self.cache = torch.full((blocks, 2, kv_heads, block_size, 2 * size), torch.nan, dtype=dtype)[:, 0]
        self.table, self.block_size = torch.randperm(blocks).view(-1, width), block_size
        self.split = [heads, kv_heads, kv_heads]
        self.qkv = [torch.randn(length, sum(self.split), size).to(dtype) for length in lengths]
        self.expected = [attend(*qkv.split(self.split, 1), size**-0.5, **options) for qkv in self.qkv]
        self.layer = PagedAttention(self.cache, heads, size**-0.5, **options)

    def step(self, *spans, append=True):
        """Runs tokens `start:end` of each sequence, checks them, and returns their output."""
        positions = [torch.arange(*span) for span in spans]
        slots = [row[at // self.block_size] * self.block_size + at % self.block_size
                 for row, at in zip(self.table, positions, strict=True)]  # fmt: skip
        starts = torch.tensor([0, *itertools.accumulate(map(len, positions))])
        batch = PagedBatch().set(
            starts, torch.tensor([end for _, end in spans]), self.table, torch.cat(slots)
        )
        rows = torch.cat([qkv[at] for qkv, at in zip(self.qkv, positions, strict=True)])
        query, key, value = rows.split(self.split, 1)
        out = torch.full_like(query, torch.nan).contiguous()
        self.layer(query, key if append else None, value if append else None, batch, out)
        expected = torch.cat([whole[at] for whole, at in zip(self.expected, positions, strict=True)])
        torch.testing.assert_close(out.double(), expected, atol=TOLERANCE[out.dtype], rtol=0)
        return out

    def serve(self):
        self.step((0, 1), (0, 37), (0, 130))
        self.step((1, 2), (37, 37), (130, 199))
        self.step((2, 3), (37, 38), (199, 200))


LENGTHS = (3, 38, 200)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size"),
    [(4, 2, 64, 16), (1, 1, 4, 16), (2, 1, 6, 16), (7, 1, 24, 48), (3, 3, 72, 128), (64, 1, 16, 32)],
)
def test_shapes(heads, kv_heads, size, block_size, dtype):
    Sequences(LENGTHS, heads, kv_heads, size, block_size, dtype).serve()


@pytest.mark.parametrize(
    "options",
    [
        *(dict(window=window) for window in (1, 16, 17, 70)),
        dict(softcap=1.5),
        dict(alibi_slopes=torch.tensor([0.5, 0.1, 0.01, 0.0])),
        dict(sinks=torch.tensor([3.0, -2.0, 200.0, -torch.inf])),
        dict(sinks=torch.tensor([3.0, -2.0, 0.0, 1.0]).bfloat16(), window=5, softcap=2.0),
    ],
    ids=lambda options: "+".join(options),
)
def test_variants(options):
    Sequences(LENGTHS, **options).serve()


def test_blocks_before_the_window_are_not_read():
    sequences = Sequences([200], window=20)
    sequences.step((0, 190))
    sequences.cache[sequences.table[0, :10]] = torch.nan
    sequences.table[0, :10] = -1
    sequences.step((190, 200))


def test_a_token_gives_the_same_bits_alone_and_in_a_prefill():
    sequences = Sequences([150], window=100)
    prefill = sequences.step((0, 150))
    assert torch.equal(sequences.step((140, 141), append=False), prefill[140:141])


def test_a_padding_token_is_not_cached():
    cache, ones = torch.zeros(1, 1, 16, 8), torch.ones(1, 1, 4)
    batch = PagedBatch().set(torch.tensor([0, 1]), torch.tensor([1]), torch.tensor([[0]]), torch.tensor([-1]))
    PagedAttention(cache, 1, 1.0)(ones, ones, ones, batch, torch.empty(1, 1, 4))
    assert not cache.any()


@pytest.mark.parametrize(
    ("starts", "length", "block", "slot", "cause"),
    [
        ([0, 2], 2, 0, 0, "queries do not fit"),
        ([0, 1], 17, 0, 0, "length does not fit"),
        ([0, 1], 0, 0, 0, "length does not fit"),
        ([0, 1], 1, 1, 0, "block is outside"),
        ([0, 1], 1, -1, 0, "block is outside"),
        ([0, 1], 1, 0, 16, "slot is outside"),
    ],
)
def test_an_index_out_of_range_is_an_error(starts, length, block, slot, cause):
    batch = PagedBatch().set(*map(torch.tensor, (starts, [length], [[block]], [slot])))
    ones = torch.ones(1, 1, 4)
    with pytest.raises(QmoeError, match=cause):
        PagedAttention(torch.zeros(1, 1, 16, 8), 1, 1.0)(ones, ones, ones, batch, torch.empty(1, 1, 4))
