from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from qmoe_kernels import QmoeError, quantize_activations, set_scale_factor, swizzle_scales, unswizzle_scales

TORCHAO = load_file(Path(__file__).parent / "fixtures/torchao.safetensors")


@pytest.mark.parametrize("shape", ["1x1", "128x4", "200x6", "257x9"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu])
def test_the_layout_is_torchaos(shape, dtype):
    plain = TORCHAO[f"{shape}.plain"]
    tiled = swizzle_scales(plain.view(dtype))
    assert tiled.dtype == dtype
    assert torch.equal(tiled.view(torch.uint8).flatten(), TORCHAO[f"{shape}.tiled"])
    assert torch.equal(unswizzle_scales(tiled, *plain.shape).view(torch.uint8), plain)


def test_experts_are_padded_one_by_one():
    tiled = swizzle_scales(TORCHAO["200x6.plain"].expand(3, -1, -1))
    assert tiled.shape == (3, 2, 2, 32, 4, 4)
    assert torch.equal(tiled[2].flatten(), TORCHAO["200x6.tiled"])


@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4", "nvfp4"])
def test_quantized_activations_are_torchaos_in_memory_that_held_nan(device, scheme, monkeypatch):
    def dirty(self, *shape, **keywords):
        return self.new_zeros(*shape, **keywords).fill_(0x7F)

    monkeypatch.setattr(torch.Tensor, "new_empty", dirty)
    static = TORCHAO["input_scale"].to(device) if scheme == "nvfp4" else None
    codes, tiled, _ = quantize_activations(TORCHAO["x"].to(device), scheme, static)
    assert torch.equal(tiled.flatten().cpu(), TORCHAO[f"{scheme}.tiled"])
    assert torch.equal(codes.cpu(), TORCHAO[f"{scheme}.codes"])


def test_set_scale_factor_counts_elements():
    tiled = torch.zeros(2, 2, 32, 4, 4, dtype=torch.uint8)
    set_scale_factor(tiled, 165, 5 * 32 + 31, 9, 32)
    set_scale_factor(tiled, 0, 2 * 16, [1, 2, 3, 4], 16)
    written = {int(at): int(tiled.flatten()[at]) for at in tiled.flatten().nonzero()}
    assert written == {1621: 9, 2: 1, 3: 2, 512: 3, 513: 4}


@pytest.mark.parametrize(("dtype", "code"), [(torch.float8_e4m3fn, 0x40), (torch.float8_e8m0fnu, 128)])
def test_set_scale_factor_encodes_values(dtype, code):
    tiled = torch.zeros(1, 1, 32, 4, 4, dtype=torch.uint8)
    set_scale_factor(tiled.view(dtype), 32, 0, 2.0, 16)
    assert tiled.flatten()[4] == tiled.sum() == code


@pytest.mark.parametrize(
    ("row", "col", "values", "cause"),
    [
        (128, 0, [1], "outside"),
        (-1, 0, [1], "outside"),
        (0, 48, [1, 2], "outside"),
        (0, 0, [1] * 5, "one to four"),
        (0, 0, [0.5], "take codes"),
        (0, 0, [256], "take codes"),
    ],
)
def test_set_scale_factor_refuses(row, col, values, cause):
    tiled = torch.zeros(1, 1, 32, 4, 4, dtype=torch.uint8)
    with pytest.raises(QmoeError, match=cause):
        set_scale_factor(tiled, row, col, values, 16)
    assert not tiled.any()


def test_unswizzle_refuses_another_shape():
    with pytest.raises(QmoeError, match="129 x 4"):
        unswizzle_scales(torch.zeros(1, 1, 32, 4, 4), 129, 4)
