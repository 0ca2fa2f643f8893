"""MiMo V2's fused FP8 projection gives the q, k and v that were put into it."""

import pytest
import torch
import torch.nn.functional as F

from qmoe_kernels import QmoeError
from tests.checkpoint.folders import assert_same, open_tensors, under, uneven

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
CHUNKS, WIDTH = 2, 256


def config(head_dim):
    full = {"num_attention_heads": 4, "num_key_value_heads": CHUNKS, "head_dim": head_dim}
    sliding = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": head_dim, "v_head_dim": 32}
    swa = {f"swa_{key}": value for key, value in sliding.items()}
    return {"model_type": "mimo_v2", "hybrid_layer_pattern": [0, 1]} | full | swa


def encode(matrix):
    scale = F.max_pool2d(matrix.abs()[None], 128, ceil_mode=True)[0] / 448
    wide = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(matrix)]
    codes = (matrix / wide).to(torch.float8_e4m3fn)
    return codes, scale, codes.float() * wide


@pytest.mark.parametrize(
    ("layer", "head_dim", "sizes", "grids"),
    [
        ("layers.0", 32, [64, 32, 32], CHUNKS),
        ("layers.0", 48, [96, 48, 48], CHUNKS),
        ("layers.0", 48, [96, 48, 48], 1),
        ("layers.0", 192, [384, 192, 192], CHUNKS),
        ("layers.1", 48, [192, 96, 64], CHUNKS),
        ("mtp.layers.0", 48, [192, 96, 64], CHUNKS),
    ],
)
def test_chunks_are_sorted_into_q_k_and_v(tmp_path, layer, head_dim, sizes, grids):
    parts = map(encode, uneven(CHUNKS * sum(sizes), WIDTH).chunk(grids))
    codes, scale, values = map(torch.cat, zip(*parts, strict=True))
    tensors = under(f"model.{layer}.self_attn.qkv_proj", {"weight": codes, "weight_scale_inv": scale})
    weights = open_tensors(tmp_path, tensors, FP8, **config(head_dim)).weights
    assert len(weights) == 3
    for letter, expected in zip("qkv", values.view(CHUNKS, -1, WIDTH).split(sizes, 1), strict=True):
        stored, expected = weights[f"model.{layer}.self_attn.{letter}_proj"], expected.reshape(-1, WIDTH)
        assert (stored.shape, stored.scheme) == (expected.shape, stored.read().scheme)
        assert_same(stored.read().dequantize(), expected)
        assert_same(stored.read(range(16, 60), range(128, 256)).dequantize(), expected[16:60, 128:])


@pytest.mark.parametrize(
    ("rows", "others", "message"),
    [
        (256, {"weight_scale": torch.ones(())}, "order of a fused FP8 projection's rows"),
        (256, {"weight_scale_inv": torch.ones(2, 2), "bias": torch.ones(256)}, "no bias"),
        (384, {"weight_scale_inv": torch.ones(3, 2)}, "expected 2 chunks of 128 rows"),
        (256, {"weight_scale_inv": torch.ones(3, 2)}, r"weight_scale_inv: expected .*\[2, 2\]"),
    ],
)
def test_other_fp8_layouts_are_refused(tmp_path, rows, others, message):
    parts = {"weight": torch.ones(rows, WIDTH).to(torch.float8_e4m3fn)} | others
    with pytest.raises(QmoeError, match=message):
        open_tensors(tmp_path, under("model.layers.0.self_attn.qkv_proj", parts), FP8, **config(32))
