"""`quantize_model` keeps what is attached to a layer, or names the layer and changes nothing."""

import copy
import functools

import accelerate
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import qmoe_plugin as qmoe
from qmoe_kernels import QmoeError
from qmoe_layers import QuantExperts, QuantLinear
from tests.tiny.families import float_model
from tests.tiny.write import INPUT_IDS
from tests.transformers.outputs import assert_close, logits_of


class Tripling(ModelHook):
    def post_forward(self, module, output):
        return 3 * output


def with_state(layer):
    layer.gain = 3
    layer.register_forward_hook(lambda module, _, output: module.gain * output)


def with_own_forward(layer):
    original = layer.forward
    layer.forward = functools.wraps(original)(lambda *inputs: 3 * original(*inputs))


def gradient_hook(register):
    return lambda layer: getattr(layer, register)(lambda _, gradients, *__: (3 * gradients[0],))


KEPT = {
    "forward": lambda x: x.register_forward_hook(lambda _, __, output: 3 * output),
    "forward with keywords": lambda x: x.register_forward_hook(lambda *a: 3 * a[3], with_kwargs=True),
    "pre": lambda x: x.register_forward_pre_hook(lambda _, inputs: 3 * inputs[0]),
    "pre with keywords": lambda x: x.register_forward_pre_hook(
        lambda _, a, k: ((3 * a[0],), k), with_kwargs=True
    ),
    "backward": gradient_hook("register_full_backward_hook"),
    "backward pre": gradient_hook("register_full_backward_pre_hook"),
    "state on the layer": with_state,
    "accelerate": lambda x: add_hook_to_module(x, Tripling()),
    "accelerate, removed": lambda x: remove_hook_from_module(add_hook_to_module(x, Tripling())),
    "parametrized bias": lambda x: parametrize.register_parametrization(x, "bias", nn.Softplus()),
}
COMPUTED = {
    "parametrization": lambda x: parametrize.register_parametrization(x, "weight", nn.ReLU()),
    "weight norm": parametrizations.weight_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "pruning": lambda x: prune.l1_unstructured(x, "weight", 0.5),
}
REFUSED = {
    "forward` of its own": with_own_forward,
    "`forward`": lambda x: (with_own_forward(x), add_hook_to_module(x, Tripling())),
    "of its own": lambda x: (add_hook_to_module(x, Tripling()), with_own_forward(x)),
    "state-dict hook": lambda x: x.register_state_dict_post_hook(lambda *_: None),
    "a state-dict": lambda x: x.register_load_state_dict_pre_hook(lambda *_: None),
    "register_backward_hook": gradient_hook("register_backward_hook"),
    "parameter's gradient": lambda x: x.weight.register_hook(lambda gradient: gradient),
    "bias_orig": lambda x: prune.l1_unstructured(x, "bias", 0.5),
    "observer": lambda x: x.add_module("observer", nn.Identity()),
}


def pair_of_layers():
    """Its weights are ones that MXFP4 holds exactly."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).eval()
    for layer in model:
        layer.weight.data = torch.randint(-4, 5, (64, 64)) / 32
    return model


def output_and_gradient(model):
    x = torch.linspace(-1, 1, 192).view(3, 64).requires_grad_()
    output = model(x)
    return output.detach(), *torch.autograd.grad(output.square().sum(), x)


@pytest.mark.parametrize("kind", KEPT | COMPUTED)
def test_outputs_and_gradients_stay(kind):
    model = pair_of_layers()
    (KEPT | COMPUTED)[kind](model[1])
    if kind == "old spectral norm":
        model.train()(torch.ones(64))
    expected = output_and_gradient(model.eval())
    qmoe.quantize_model(model, "mxfp4")
    assert isinstance(model[0], QuantLinear)
    assert (not any(x.ndim == 2 for x in model[1].parameters())) == (kind in KEPT)
    for found, wanted in zip(output_and_gradient(model), expected, strict=True):
        assert_close(found, wanted)


def test_a_handle_still_removes_its_hook():
    model, x = pair_of_layers(), torch.randn(64)
    handle = KEPT["forward"](model[1])
    hooked = qmoe.quantize_model(model, "int8-g64")(x)
    handle.remove()
    assert torch.equal(hooked, 3 * model(x))


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_kept_is_refused_unless_the_layer_stays_in_float(cause, tmp_path):
    model = pair_of_layers()
    REFUSED[cause](model[1])
    with pytest.raises(QmoeError, match=f"^1 has .*{cause}"):
        qmoe.quantize_model(model, "int8-g64")
    assert type(model[0]) is nn.Linear
    (tmp_path / "recipe.yaml").write_text('default: int8-g64\nmodules: {"1": float}')
    assert isinstance(qmoe.quantize_model(model, tmp_path / "recipe.yaml")[0], QuantLinear)


@pytest.mark.parametrize("family", ["mixtral", "llama4", "gemma2"])
@pytest.mark.parametrize("kind", ["forward", "accelerate", "dispatch"])
def test_experts_embeddings_and_heads_keep_theirs(family, kind):
    def attach(model):
        if kind == "dispatch":
            return accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
        for name, module in model.named_modules():
            if name.endswith((".experts", "embed_tokens", "lm_head")):
                KEPT[kind](module)
        return model

    model = float_model(family)
    expected = logits_of(attach(qmoe.quantize_model(copy.deepcopy(model), "int8-g64")))
    assert_close(logits_of(qmoe.quantize_model(attach(model), "int8-g64")), expected)
    assert model(INPUT_IDS).logits.isfinite().all()


@pytest.mark.parametrize(
    "attach",
    [
        with_own_forward,
        lambda experts: KEPT["forward"](experts.act_fn),
        lambda experts: parametrize.register_parametrization(experts, "gate_up_proj", nn.ReLU()),
        lambda experts: parametrize.register_parametrization(experts, "down_proj", nn.ReLU()),
    ],
)
def test_changed_experts_are_refused(attach):
    model = float_model("mixtral")
    attach(model.model.layers[1].mlp.experts)
    with pytest.raises(QmoeError, match=r"layers\.1\.\w+\.experts"):
        qmoe.quantize_model(model, "int8-g64")
    assert not any(isinstance(module, QuantExperts) for module in model.modules())
