"""Dequantized weights against each producer's own code. Those that are not installed are skipped."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from qmoe_plugin.checkpoint import open_checkpoint
from tests.checkpoint.folders import assert_same, open_tensors
from tests.checkpoint.published import all_matrices, published


def each(pattern):
    return pytest.mark.parametrize("folder", published(pattern), ids=lambda folder: folder.name)


def quantized_modules(folder):
    """Each quantized matrix as qmoe reads it, with its tensors as the safetensors library reads them."""
    tensors = load_file(folder / "model.safetensors")
    matrices = {name: x for name, x in all_matrices(open_checkpoint(folder)).items() if not x.scheme.is_float}
    assert len(matrices) >= 24
    for name, stored in matrices.items():
        parts = {key.rpartition(".")[2]: x for key, x in tensors.items() if key.rpartition(".")[0] == name}
        yield stored.read().dequantize(), parts


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@each("*-ct-*")
def test_compressed_tensors(folder):
    library = pytest.importorskip("compressed_tensors")
    (scheme,) = library.QuantizationConfig.model_validate(settings_of(folder)).config_groups.values()
    compressor = library.BaseCompressor.get_value_from_registry(scheme.format)
    for ours, parts in quantized_modules(folder):
        theirs = compressor.decompress(parts, scheme)["weight"]
        # It rounds the scale, and then the product, to bfloat16.
        torch.testing.assert_close(ours, theirs.float(), rtol=2**-7, atol=0)


@each("*-modelopt-nvfp4")
def test_modelopt(folder):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    for ours, parts in quantized_modules(folder):
        theirs = qtensor.NVFP4QTensor(ours.shape, torch.float32, parts["weight"]).dequantize(
            scale=parts["weight_scale"], double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
        )
        assert_same(ours, theirs)


def test_gpt_oss(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, theirs = {}, {}
    for name, rows, groups in (("gate_up_proj", 192, 2), ("down_proj", 64, 3)):
        blocks = torch.randint(256, (2, rows, groups, 16), dtype=torch.uint8)
        scales = torch.randint(90, 130, (2, rows, groups), dtype=torch.uint8)
        tensors |= {f"mlp.experts.{name}_blocks": blocks, f"mlp.experts.{name}_scales": scales}
        theirs[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    experts = open_tensors(tmp_path, tensors, {"quant_method": "mxfp4"}, model_type="gpt_oss").experts
    expected = theirs["gate_up_proj"][:, ::2], theirs["gate_up_proj"][:, 1::2], theirs["down_proj"]
    for projection, stack in zip(experts["mlp.experts"].projections, expected, strict=True):
        assert torch.equal(torch.stack([weight.read().dequantize() for weight in projection.weights]), stack)


@each("*-mlx-*")
def test_mlx(folder):
    mx = pytest.importorskip("mlx.core")
    arrays, settings = mx.load(str(folder / "model.safetensors")), settings_of(folder)
    ours = all_matrices(open_checkpoint(folder))
    for module in (name.removesuffix(".scales") for name in arrays if name.endswith(".scales")):
        entry = settings.get(module, settings)
        terms = [
            arrays[f"{module}.{suffix}"] for suffix in ("scales", "biases") if f"{module}.{suffix}" in arrays
        ]
        theirs = mx.dequantize(
            arrays[f"{module}.weight"],
            *(term if term.dtype == mx.uint8 else term.astype(mx.float32) for term in terms),
            group_size=entry["group_size"],
            bits=entry["bits"],
            mode=entry.get("mode", "affine"),
            dtype=mx.float32,
        )
        for number, matrix in enumerate(np.array(theirs).reshape(-1, *theirs.shape[-2:])):
            stored = ours.pop(module.replace("switch_mlp", f"experts.{number}"))
            assert_same(stored.read().dequantize(), torch.from_numpy(matrix))
    assert not ours
