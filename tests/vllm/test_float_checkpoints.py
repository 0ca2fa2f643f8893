"""Quantizing while loading, sleeping and reloading, in one real engine."""

from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from qmoe_kernels import quantize
from tests.tiny import write_tiny
from tests.vllm.engine import assert_logits_match, expected_of, logits, with_engine

pytestmark = pytest.mark.engine

RECIPE = """
default: int4-g64
embeddings: int6-g64
modules:
  "*.experts.down_proj": nvfp4
  "*.k_proj": float
"""


def scheme_of(name):
    if "experts" in name and "down_proj" in name:
        return "nvfp4"
    if "k_proj" in name or "norm" in name or name.endswith("mlp.gate.weight"):
        return "float"
    return "int4-g64" if "_proj" in name else "int6-g64"


def transformers_logits(folder, ids, scratch):
    """Stock transformers in float32, on the dequantized weights."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        tensors[name] = (
            tensor if scheme_of(name) == "float" else quantize(tensor, scheme_of(name)).dequantize()
        )
    scratch.mkdir()
    save_file(tensors, scratch / "model.safetensors")
    (scratch / "config.json").write_text((folder / "config.json").read_text())
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.float32)(torch.tensor([ids])).logits[
            0
        ]


def addresses(model):
    return {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


def float_matrices(model):
    return sorted(n for n, p in model.named_parameters() if p.ndim > 1 and ".quantized." not in n)


def scramble(model):
    for parameter in model.parameters():
        assert parameter.is_contiguous()
        parameter.data.reshape(-1).view(torch.uint8).fill_(0x7F)


def stream_in(worker, file):
    worker.reload_weights(weights_iterator=load_file(file).items())


def life_cycle(ids, first, second, llm):
    seen = {"loaded": logits(ids, llm), "floats": llm.apply_model(float_matrices)[0]}
    before = llm.apply_model(addresses)
    llm.sleep(level=2)
    llm.wake_up()
    llm.apply_model(scramble)
    llm.collective_rpc("reload_weights")
    seen["woken"] = logits(ids, llm)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
    seen["replaced"] = logits(ids, llm)
    llm.collective_rpc(stream_in, args=(first / "model.safetensors",))
    return seen | {"streamed": logits(ids, llm), "moved": llm.apply_model(addresses) != before}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("float")
    first, second = (write_tiny(root / name, "qwen3_moe") for name in ("first", "second"))
    tensors = load_file(first / "model.safetensors")
    changed = {
        name: tensor.flip(0) if "up_proj" in name or "v_proj" in name else tensor
        for name, tensor in tensors.items()
    }
    save_file(changed, second / "model.safetensors")
    (root / "recipe.yaml").write_text(RECIPE)
    ids, _ = expected_of(first)
    options = {
        "additional_config": {"qmoe": {"recipe": str(root / "recipe.yaml")}},
        "enable_sleep_mode": True,
    }
    seen = with_engine(first, partial(life_cycle, ids, first, second), **options)
    return seen, [
        transformers_logits(folder, ids, root / f"{folder.name}-real") for folder in (first, second)
    ]


def test_logits_match_transformers_on_the_dequantized_weights(run):
    seen, expected = run
    assert_logits_match(seen["loaded"], expected[0])


def test_only_routers_stay_whole_in_float(run):
    assert run[0]["floats"] == [f"model.layers.{layer}.mlp.gate.weight" for layer in range(2)]


def test_reloading_restores_discarded_weights_at_the_same_addresses(run):
    seen, _ = run
    assert np.array_equal(seen["woken"], seen["loaded"])
    assert np.array_equal(seen["streamed"], seen["loaded"])
    assert not seen["moved"]


def test_reloading_another_checkpoint(run):
    seen, expected = run
    assert (expected[1] - expected[0]).norm() > 0.2 * expected[0].norm()
    assert_logits_match(seen["replaced"], expected[1])
