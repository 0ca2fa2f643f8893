"""Attention over a compressed cache, against float64 attention on whole sequences."""

import itertools

import pytest
import torch

from qmoe_kernels import QmoeError
from qmoe_kernels.cpu.host_ops import PagedBatch, latent_attention
from tests.host.test_attention import TOLERANCE, attend

STEPS = [[(0, 1), (0, 20), (0, 60)], [(1, 2), (20, 20), (60, 61)], [(2, 5), (20, 37), (61, 70)]]


def serve(heads, size, value_size, block_size, dtype):
    """Checks each step, over a cache of NaN in shuffled blocks that lie apart."""
    width = -(-70 // block_size)
    cache = torch.full((3 * width, 2, block_size, size), torch.nan, dtype=dtype)[:, 0]
    table, rows = torch.randperm(3 * width).view(3, width), torch.randn(3, 70, heads + 1, size).to(dtype)
    expected = torch.stack([attend(x[:, 1:], x[:, :1], x[:, :1, :value_size], size**-0.5) for x in rows])
    for spans in STEPS:
        owners = torch.cat([torch.full((end - start,), i) for i, (start, end) in enumerate(spans)])
        at = torch.cat([torch.arange(*span) for span in spans])
        starts = torch.tensor([0, *itertools.accumulate(end - start for start, end in spans)])
        slots = table[owners, at // block_size] * block_size + at % block_size
        batch = PagedBatch().set(starts, torch.tensor(spans)[:, 1], table, slots)
        x = rows[owners, at]
        out = latent_attention(x[:, 1:], x[:, 0], cache, batch, size**-0.5, value_size)
        torch.testing.assert_close(out.double(), expected[owners, at], atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(
    ("heads", "size", "value_size", "block_size"), [(16, 576, 512, 16), (5, 21, 13, 48), (20, 32, 32, 16)]
)
def test_prompts_in_pieces_and_decoding(heads, size, value_size, block_size, dtype, isa):
    serve(heads, size, value_size, block_size, dtype)


def test_several_threads(set_threads):
    set_threads(3)
    serve(6, 40, 32, 16, torch.float32)


@pytest.mark.parametrize(
    ("length", "block", "slot", "value_size", "cause"),
    [
        (17, 0, 0, 4, "length does not fit"),
        (1, 1, 0, 4, "block is outside"),
        (1, 0, 16, 4, "slot is outside"),
        (1, 0, 0, 9, "values of size 9"),
    ],
)
def test_an_index_out_of_range_is_an_error(length, block, slot, value_size, cause):
    batch = PagedBatch().set(*map(torch.tensor, ([0, 1], [length], [[block]], [slot])))
    with pytest.raises(QmoeError, match=cause):
        latent_attention(torch.ones(1, 2, 8), torch.ones(1, 8), torch.zeros(1, 16, 8), batch, 1.0, value_size)
