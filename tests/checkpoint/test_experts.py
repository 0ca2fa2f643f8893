"""Every layout of routed experts gives the same gate, up and down matrices."""

import pytest
import torch

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import checkpoint_from_tensors
from tests.checkpoint.folders import assert_same, open_tensors, under, uneven
from tests.tiny import encoders

ROLES = ("gate_proj", "up_proj", "down_proj")


def separate(gate, up, down, names=ROLES):
    parts = zip(names, (gate, up, down), strict=True)
    return {f"experts.{n}.{name}.weight": matrix for name, stack in parts for n, matrix in enumerate(stack)}


def fused(gate, up, down):
    return {"experts.gate_up_proj": torch.cat([gate, up], 1), "experts.down_proj": down}


def interleaved(gate, up, down):
    return {"experts.gate_up_proj": torch.stack([gate, up], 2).flatten(1, 2).mT, "experts.down_proj": down.mT}


LAYOUTS = {
    "qwen3_moe": separate,
    "mixtral": lambda *stacks: separate(*stacks, names=("w1", "w3", "w2")),
    "qwen3_5_moe": fused,
    "qwen3_vl_moe": lambda *stacks: {name: x.mT for name, x in fused(*stacks).items()},
    "granitemoe": lambda gate, up, down: {
        "input_linear.weight": torch.cat([gate, up], 1),
        "output_linear.weight": down,
    },
    "gpt_oss": interleaved,
    "mlx": lambda *stacks: {f"switch_mlp.{role}.weight": x for role, x in zip(ROLES, stacks, strict=True)},
}


def stacks(hidden=8, intermediate=12, count=3):
    return (*torch.randn(2, count, intermediate, hidden), torch.randn(count, hidden, intermediate))


@pytest.mark.parametrize(
    ("hidden", "intermediate"), [(8, 12), (8, 4), (8, 8)], ids=["oblong", "square gate_up", "square down"]
)
@pytest.mark.parametrize("family", LAYOUTS)
def test_layouts(family, hidden, intermediate, tmp_path):
    expected = stacks(hidden, intermediate)
    checkpoint = open_tensors(tmp_path, under("mlp", LAYOUTS[family](*expected)), model_type=family)
    assert not checkpoint.weights and not checkpoint.tensors
    for projection, role, stack in zip(
        checkpoint.experts["mlp.experts"].projections, ROLES, expected, strict=True
    ):
        assert [weight.name for weight in projection.weights] == [f"mlp.experts.{n}.{role}" for n in range(3)]
        assert torch.equal(torch.stack([weight.read().codes for weight in projection.weights]), stack)
        assert torch.equal(projection.weights[2].read(range(1, 3), range(2, 4)).codes, stack[2, 1:3, 2:4])


def test_a_block_that_straddles_gate_and_up_serves_both(tmp_path):
    tensors, real = {}, {}
    for name, shape in (("gate_up_proj", (384, 256)), ("down_proj", (256, 192))):
        parts, real[name] = encoders.fp8(uneven(*shape), (128, 128))
        tensors |= {name: parts["weight"][None], f"{name}_scale_inv": parts["weight_scale"][None]}
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (up,) = open_tensors(tmp_path, under("mlp.experts", tensors), settings).experts["mlp.experts"].up.weights
    assert up.scheme == up.read().scheme
    assert_same(up.read().dequantize(), real["gate_up_proj"][192:])


def without(tensors, part):
    return {name: tensor for name, tensor in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: without(x, "1.up_proj"), r"mlp\.experts\.1\.up_proj is missing"),
        (lambda x: without(x, "experts.2"), r"mlp\.experts\.2\.\w+ is missing"),
        (lambda x: without(x, "down_proj"), r"mlp\.experts\.down_proj is missing"),
        (lambda x: separate(*stacks(count=4)), "found 4 experts, the config has 3"),
        (lambda x: fused(*stacks(count=2)), "found 2 experts, the config has 3"),
        (lambda x: x | {"experts.1.up_proj.weight": torch.ones(11, 8)}, r"experts\.1\.up_proj is \[11, 8\]"),
        (lambda x: x | {"experts.1.up_proj.bias": torch.ones(12)}, r"experts\.0\.up_proj\.bias is missing"),
        (lambda x: x | {"experts.1.up_proj.lora": torch.ones(1)}, r"experts\.1\.up_proj\.lora is unexpected"),
        (lambda x: x | {"experts.1.w3.weight": torch.ones(12, 8)}, "hold the same projection"),
        (lambda x: x | without(fused(*stacks()), "down"), "both fused and separate"),
        (lambda x: fused(*stacks()) | {"experts.down_proj": torch.ones(3, 8, 9)}, r"needs \[9, 8\]"),
        (
            lambda x: fused(*stacks()) | {"experts.down_proj_bias": torch.ones(2, 8)},
            "down_proj_bias: expected",
        ),
        (
            lambda x: fused(*stacks()) | {"experts.down_proj": torch.ones(8, 12)},
            "down_proj: expected stacked",
        ),
    ],
)
def test_incomplete_or_misshapen_experts_are_named(change, cause):
    with pytest.raises(QmoeError, match=cause):
        checkpoint_from_tensors({"num_experts": 3}, under("mlp", change(separate(*stacks()))))
