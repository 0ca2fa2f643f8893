"""What earlier releases saved opens, and gives the outputs that it gave them."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

import qmoe_plugin as qmoe
from qmoe_kernels import matmul
from tests.conftest import HAS_GPU

FAMILIES = ["granitemoe", "mixtral", "gpt_oss", "llama4_text", "gemma3_text"]
INTERPRETED = pytest.mark.skipif(HAS_GPU, reason="its tensors are on the CPU, for Triton's interpreter")
families = pytest.mark.parametrize("family", FAMILIES)
backends = pytest.mark.parametrize("backend", ["cpu", "reference", pytest.param("triton", marks=INTERPRETED)])


@pytest.fixture(scope="module", params=["81e1a24", "5355216"])
def release(request, tmp_path_factory):
    """The folder that `fixtures/releases/write.py` wrote at that commit."""
    folder = tmp_path_factory.mktemp("releases")
    shutil.unpack_archive(Path(__file__).parent / "fixtures/releases/saved.tar.xz", folder)
    return folder / request.param


def assert_same(found, expected):
    """But for float32's rounding."""
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


def assert_same_logits(model, folder):
    ids, logits, _ = torch.load(folder / "logits.pt")
    assert_same(model(ids).logits, logits)


@families
def test_checkpoints(release, family):
    ids, *outputs = torch.load(release / family / "logits.pt")
    for name, logits in zip(("saved", "converted"), outputs, strict=True):
        assert_same(qmoe.from_pretrained(release / family / name, dtype="float32")(ids).logits, logits)


@families
def test_a_state_dict(release, family):
    folder = release / family
    config = transformers.AutoConfig.from_pretrained(folder / "saved")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    qmoe.quantize_model(model, folder / "recipe.yaml").load_state_dict(torch.load(folder / "state.pt"))
    assert_same_logits(model, folder)


@families
def test_a_pickled_model_runs_and_saves(release, family, tmp_path):
    folder = release / family
    model = torch.load(folder / "pickle.pt", weights_only=False)
    assert_same_logits(model, folder)
    torch.testing.assert_close(model.state_dict(), torch.load(folder / "state.pt"), rtol=0, atol=0)
    model.save_pretrained(tmp_path)
    assert_same_logits(qmoe.from_pretrained(tmp_path, dtype="float32"), folder)


@backends
def test_pickled_layers(release, backend):
    for layer, inputs, output in torch.load(release / backend / "layers.pt", weights_only=False):
        assert_same(layer(*inputs), output)


@backends
def test_pickled_weights(release, backend):
    for weight, x, output in torch.load(release / backend / "weights.pt", weights_only=False):
        assert_same(matmul(x, weight), output)
