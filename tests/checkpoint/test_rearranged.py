"""Weights made of other weights' rows keep their values, and their scheme where they can."""

from functools import partial

import pytest
import torch

from qmoe_plugin.checkpoint.rearranged import gathered
from tests.checkpoint.folders import assert_same, open_matrix, uneven
from tests.tiny import encoders

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
BLOCKS = FP8, partial(encoders.fp8, block=(128, 128))
MXFP8 = {"quant_method": "mxfp8"}, partial(encoders.mx, bits=8)
SHUFFLED = (
    {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False},
    partial(encoders.gptq, shuffled=True),
)


@pytest.mark.parametrize(
    ("sources", "index", "scheme"),
    [
        ([(BLOCKS, 256)], range(128, 200), "fp8-block"),
        ([(BLOCKS, 256)], range(64, 200), "fp8-block-1x128"),
        ([(BLOCKS, 256)], range(255, 0, -2), "fp8-block-1x128"),
        ([(BLOCKS, 128), (BLOCKS, 64)], range(192), "fp8-block"),
        ([(BLOCKS, 64), (BLOCKS, 128)], range(192), "fp8-block-1x128"),
        ([(BLOCKS, 64), (MXFP8, 64)], range(128), "float"),
        ([(SHUFFLED, 64)], range(63, 0, -1), "int4-g64-zp"),
        ([(SHUFFLED, 64), (SHUFFLED, 64)], range(128), "float"),
    ],
)
def test_gathered_rows(sources, index, scheme, tmp_path):
    stored, real, index = [], [], torch.tensor(index)
    for number, ((settings, encode), rows) in enumerate(sources):
        parts, values = encode(uneven(rows, 256))
        stored.append(open_matrix(tmp_path / str(number), parts, settings))
        real.append(values)
    weight, expected = gathered("joined", stored, index), torch.cat(real)[index]
    assert weight.scheme.name == weight.read().scheme.name == scheme
    assert_same(weight.read().dequantize(), expected)
    assert_same(weight.read(range(5, 40), range(128, 256)).dequantize(), expected[5:40, 128:])
