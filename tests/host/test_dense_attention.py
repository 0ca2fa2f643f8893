"""Attention over transformers' layout of keys and values, against float64."""

import pytest
import torch

from qmoe_kernels import QmoeError
from qmoe_kernels.cpu.dense_attention import DenseAttention
from qmoe_kernels.tensor import FLOAT_DTYPES
from tests.cpu.weights import assert_rounded


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("group", "length", "size", "width"),
    [(1, 1, 3, 5), (2, 17, 64, 64), (7, 70, 24, 100), (4, 300, 128, 128)],
)
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_token_is_appended_and_attends(isa, dtype, group, length, size, width, is_masked):
    keys, values = (torch.randn(3, 2, length, count).to(dtype) for count in (size, width))
    query, mask = 3 * torch.randn(3, 2 * group, 1, size).to(dtype), torch.rand(3, length) < 0.5
    mask[:, -1] = True
    mask |= not is_masked
    # What is masked, or lies past the end, must not count.
    held = [torch.full((3, 2, length + 2, count), torch.nan, dtype=dtype) for count in (size, width)]
    for buffer, x in zip(held, (keys, values), strict=True):
        buffer[:, :, : length - 1] = x.masked_fill(~mask[:, None, :, None], torch.nan)[:, :, :-1]
    kernel = DenseAttention()
    kernel.hold(*held)
    kernel.use(length, mask if is_masked else None)
    found = kernel(query, None, keys[:, :, -1:], values[:, :, -1:])

    scores = query.double() @ keys.double().repeat_interleave(group, 1).mT * size**-0.5
    weights = scores.masked_fill(~mask[:, None, None], -torch.inf).softmax(-1)
    assert_rounded(found, weights @ values.double().repeat_interleave(group, 1))
    assert torch.equal(held[0][:, :, length - 1], keys[:, :, -1])
    assert torch.equal(held[1][:, :, length - 1], values[:, :, -1])


def test_nothing_is_read_outside_the_cache():
    kernel, query = DenseAttention(), torch.zeros(1, 2, 1, 8)
    kernel.hold(torch.zeros(1, 2, 4, 8), torch.zeros(1, 2, 4, 8))
    with pytest.raises(QmoeError, match="do not follow on"):
        kernel.hold(torch.zeros(2, 2, 4, 8), torch.zeros(2, 2, 4, 8))
    kernel.use(5)
    with pytest.raises(QmoeError, match="no room"):
        kernel(query, 1)
    kernel.use(4)
    kernel.let_go()
    with pytest.raises(QmoeError, match="no room"):
        kernel(query, 1)
