"""Model code may read the `weight` of a quantized layer, in its loader, in a hook or in its forward pass."""

import pytest
import torch
from safetensors.torch import load_file

from tests.vllm.cuda.worker import start

pytestmark = pytest.mark.engine
NAME = "model.layers.1.self_attn.o_proj"


def stored(folder):
    return load_file(folder / "model.safetensors")[f"{NAME}.weight"].float()


def near(found, expected):
    return bool((found.float() - expected).norm() < 0.02 * expected.norm())


def has_copy(layer):
    from qmoe_plugin.vllm.loading.direct_reads import FloatCopy

    return FloatCopy.of(layer).alive() is not None


def reload_negated(folder, model):
    model.load_weights((name, -x) for name, x in load_file(folder / "model.safetensors").items())


def read_while_serving(folder):
    def look(runner):
        layer = runner.model.get_submodule(NAME)
        assert not hasattr(layer, "weight") and getattr(layer, "weight", None) is None
        assert (layer.weight.dtype, layer.weight.shape) == (torch.bfloat16, stored(folder).shape)
        assert not has_copy(layer)
        weight = layer.weight
        assert near(weight, stored(folder)) and layer.weight is weight
        reload_negated(folder, runner.model)
        assert near(weight, -stored(folder)) and layer.weight is weight

    start(folder, look)


def model_class():
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    return Qwen3MoeForCausalLM


def read_in_a_hook(folder):
    def derive(model):
        model.doubled = model.get_submodule(NAME).weight * 2

    def look(runner):
        assert near(runner.model.doubled, 2 * stored(folder))
        assert not has_copy(runner.model.get_submodule(NAME))

    model_class().process_weights_after_loading = derive
    start(folder, look)


def rewritten_in_a_hook(folder):
    def fold(model):
        model.get_submodule(NAME).weight.data.mul_(2)

    def look(runner):
        layer, identity = runner.model.get_submodule(NAME), torch.eye(256).bfloat16()
        assert near(layer(identity)[0].T, 2 * stored(folder))
        reload_negated(folder, runner.model)
        assert near(layer(identity)[0].T, -2 * stored(folder))

    model_class().process_weights_after_loading = fold
    start(folder, look)


def read_in_the_loader(folder):
    plain = model_class().load_weights

    def load_weights(model, weights):
        loaded = plain(model, weights)
        model.tail = model.get_submodule(NAME).weight[5:] * 2
        return loaded

    def look(runner):
        assert torch.equal(runner.model.tail.float(), 2 * stored(folder)[5:])

    model_class().load_weights = load_weights
    start(folder, look)


@pytest.mark.parametrize(
    "case", [read_while_serving, read_in_a_hook, rewritten_in_a_hook, read_in_the_loader]
)
def test_a_weight_is_served_to_code_that_reads_it(on_gpu, small, case):
    on_gpu(case, small("Qwen3MoeForCausalLM"))
