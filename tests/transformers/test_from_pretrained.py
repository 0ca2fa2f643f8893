import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import qmoe_plugin as qmoe
from qmoe_kernels import QmoeError
from qmoe_layers import QuantEmbedding, QuantExperts, QuantLinear, WeightModule
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.checkpoint.raw import RawTensor
from tests.checkpoint.folders import under
from tests.checkpoint.published import FIXTURES, published
from tests.tiny import CASES, encoders, read_expected
from tests.tiny.families import config_of
from tests.transformers.outputs import assert_close, assert_matches, logits_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def check_loads(folder, device):
    allowed = None if device == "cpu" else False  # The expected logits are those of float activations.
    for dtype in (torch.float32, torch.bfloat16):
        model = qmoe.from_pretrained(folder, dtype=dtype, device=device, quantize_activations=allowed)
        assert (model.dtype, model.device.type, model.training) == (dtype, device, False)
        assert_matches(model, folder)
    checkpoint = open_checkpoint(folder)
    floats = sum(
        parameter.numel()
        for name, parameter in model.named_parameters()
        if parameter.ndim == 2 and name.endswith(".weight")
    )
    assert floats == sum(w.shape[0] * w.shape[1] for w in checkpoint.weights.values() if w.scheme.is_float)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("folder", published(), ids=lambda folder: folder.name)
def test_producers_checkpoints(folder, device):
    check_loads(folder, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "dialect"), CASES)
def test_families(family, dialect, device, tiny):
    check_loads(tiny(family, dialect), device)


def test_the_model_is_an_ordinary_one_with_our_layers():
    model = qmoe.from_pretrained(str(FIXTURES / "granitemoe-mlx-mxfp4"))
    layer = model.model.layers[0]
    assert isinstance(model, transformers.GraniteMoeForCausalLM) and model.dtype == torch.bfloat16
    assert isinstance(model.get_input_embeddings(), QuantEmbedding)
    assert isinstance(layer.self_attn.q_proj, QuantLinear)
    assert isinstance(layer.block_sparse_moe.experts, QuantExperts)
    assert not hasattr(model.config, "quantization_config")
    model.tie_weights()
    assert model.lm_head.segments[0] is model.model.embed_tokens.table
    with pytest.raises(QmoeError, match="not a tensor"):
        nn.functional.linear(torch.ones(128), model.lm_head.weight)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4"])
def test_a_quantized_router_still_reports_its_logits(family, tiny):
    model = qmoe.from_pretrained(tiny(family, "mlx"), dtype="float32")
    router = next(module for module in model.modules() if type(module).__name__.endswith("Router"))
    assert not list(router.parameters()) and any(isinstance(x, WeightModule) for x in router.modules())
    if family == "qwen3_moe":
        output = model(torch.tensor([[3, 4, 5]]), output_router_logits=True)
        assert [logits.shape for logits in output.router_logits] == [(3, 4)] * 2


def test_float16_keeps_what_the_model_needs_in_float32(tiny):
    model = qmoe.from_pretrained(tiny("deepseek_v3", "fp8-block"), dtype=torch.float16)
    assert model.model.layers[1].mlp.gate.e_score_correction_bias.dtype == torch.float32
    assert_matches(model, tiny("deepseek_v3", "fp8-block"))


@pytest.fixture
def edited(tiny, tmp_path):
    """A copy of a tiny checkpoint, with `change` applied to its tensors."""

    def edit(family, dialect, change, **config):
        folder = shutil.copytree(tiny(family, dialect), tmp_path / "edited")
        tensors = change(load_file(tiny(family, dialect) / "model.safetensors"))
        save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | config)
        )
        return folder

    return edit


def drop(part):
    return lambda tensors: {name: x for name, x in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("family", "dialect", "change", "config", "cause"),
    [
        (
            "mixtral",
            "mlx",
            drop("0.block_sparse_moe.gate."),
            {},
            r"0\.block_sparse_moe\.gate\.weight is missing",
        ),
        ("mixtral", "mlx", drop("lm_head"), {}, r"lm_head\.weight is missing"),
        (
            "mixtral",
            "mlx",
            drop("1.block_sparse_moe.switch"),
            {},
            r"1\.block_sparse_moe\.experts\S* is missing",
        ),
        ("mixtral", "mlx", drop("gate_proj"), {}, r"experts\.gate_proj is missing"),
        ("mixtral", "mlx", lambda x: x | {"model.stray": torch.ones(1)}, {}, r"model\.stray has no place"),
        ("mixtral", "mlx", dict, {"num_hidden_layers": 1}, r"layers\.1\.\S+ has no place"),
        (
            "mixtral",
            "mlx",
            dict,
            {"vocab_size": 300},
            r"is \[256, 192\], but config\.json implies \[300, 192\]",
        ),
        ("mixtral", "fp8-tensor", dict, {"intermediate_size": 64}, r"implies \[4, 192, 64\]"),
        ("mixtral", "mlx", dict, {"hidden_act": "tanh"}, "activation of MixtralExperts is not supported"),
        (
            "mixtral",
            "mlx",
            dict,
            {"model_type": "novel", "architectures": ["Novel"]},
            "does not know the `model_type` 'novel'",
        ),
        ("mixtral", "mlx", dict, {"rms_norm_eps": "small"}, "rejects config.json.*rms_norm_eps"),
        ("gpt_oss", "mxfp4", drop("down_proj_bias"), {}, r"bias of \S+down_proj is missing"),
        ("llama", "mlx", drop("embed_tokens"), {}, r"embed_tokens\.weight is missing"),
    ],
)
def test_a_mismatch_stops_the_load_before_anything_is_read(
    family, dialect, change, config, cause, edited, monkeypatch
):
    folder = edited(family, dialect, change, **config)
    monkeypatch.delattr(RawTensor, "read")
    with pytest.raises(QmoeError, match=cause):
        qmoe.from_pretrained(folder)


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.block_sparse_moe.experts.2.w3.weight"])
def test_nan_is_named(name, edited):
    folder = edited("mixtral", "float", lambda x: x | {name: x[name] * torch.nan})
    with pytest.raises(QmoeError, match=f"{name} holds.* NaN"):
        qmoe.from_pretrained(folder, "int4-g64")


def test_a_prediction_head_and_kv_scales_are_left_out(edited, tiny):
    floats = load_file(tiny("glm4_moe") / "model.safetensors")
    extra = {name.replace("layers.1.", "layers.2."): x for name, x in floats.items() if "layers.1." in name}
    extra |= {f"model.layers.0.self_attn.{name}": torch.ones(()) for name in ("k_scale", "v_proj.v_scale")}
    folder = edited("glm4_moe", "fp8-block", lambda x: x | extra, num_nextn_predict_layers=1)
    assert_matches(qmoe.from_pretrained(folder), folder)


def test_autogptqs_filler_biases_must_be_zero(edited, tmp_path):
    def with_bias(value):
        return lambda x: x | {"model.layers.0.mlp.down_proj.bias": torch.full((192,), value)}

    folder = edited("llama", "gptq-actorder", with_bias(0.0))
    assert_matches(qmoe.from_pretrained(folder), folder)
    shutil.rmtree(folder)
    with pytest.raises(QmoeError, match=r"down_proj\.bias has no place"):
        qmoe.from_pretrained(edited("llama", "gptq-actorder", with_bias(1.0)))


@pytest.mark.parametrize("gain", [1, 2])
def test_a_second_copy_of_a_tied_head_is_shared_only_if_equal(gain, edited):
    folder = edited("llama", "float", lambda x: x | {"lm_head.weight": gain * x["model.embed_tokens.weight"]})
    model = qmoe.from_pretrained(folder, dtype=torch.float32)
    model.tie_weights()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (gain == 1)
    assert_close(logits_of(model), gain * read_expected(folder)[1])


def test_experts_of_one_layer_may_differ_in_format(edited, tiny):
    name = "model.layers.0.block_sparse_moe.experts.2.w2"
    parts, real = encoders.fp8(load_file(tiny("mixtral") / "model.safetensors")[f"{name}.weight"].float())
    folder = edited(
        "mixtral", "float", lambda x: x | under(name, parts), quantization_config={"quant_method": "fp8"}
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(tiny("mixtral"), dtype=torch.float32)
    stock.model.layers[0].mlp.experts.down_proj.data[2] = real
    assert_close(logits_of(qmoe.from_pretrained(folder, dtype=torch.float32)), logits_of(stock))


def test_a_multimodal_config_without_its_vision_tower_gives_the_language_model(edited, tiny):
    text = json.loads((tiny("llama4", "mlx") / "config.json").read_text())
    config = {
        "model_type": "llama4",
        "architectures": ["Llama4ForConditionalGeneration"],
        "text_config": text,
    }
    folder = edited("llama4", "mlx", lambda x: under("language_model", x), **config)
    assert_matches(qmoe.from_pretrained(folder), folder)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_without_a_dtype_in_the_config_the_norms_decide(dtype, edited):
    folder = edited(
        "mixtral", "float", lambda x: {k: v.to(dtype) for k, v in x.items()}, dtype=None, torch_dtype=None
    )
    assert qmoe.from_pretrained(folder).dtype == dtype


def test_the_tensors_decide_whether_a_checkpoint_takes_a_recipe(edited):
    folder = edited("mixtral", "float", lambda x: x, quantization_config={"quant_method": "fp8"})
    assert isinstance(qmoe.from_pretrained(folder, "int4-g64").model.layers[0].self_attn.q_proj, QuantLinear)


@pytest.mark.parametrize(
    ("dialect", "options", "cause"),
    [
        ("mlx", {"recipe": "nvfp4"}, "already quantized"),
        ("float", {"recipe": "int7"}, "unknown scheme"),
        ("float", {"dtype": torch.int8}, "dtype torch.int8 is not supported"),
    ],
)
def test_bad_arguments(dialect, options, cause, tiny):
    with pytest.raises(QmoeError, match=cause):
        qmoe.from_pretrained(tiny("mixtral", dialect), **options)


_MEASURE = """
import re, sys, qmoe_plugin as qmoe
def size(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
qmoe.from_pretrained(sys.argv[1], "int4-g64")
open("/proc/self/clear_refs", "w").write("5")
before = size("VmRSS")
model = qmoe.from_pretrained(sys.argv[2], "int4-g64")
print(size("VmHWM") - before, sum(x.nbytes for x in (*model.parameters(), *model.buffers())))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_quantizing_while_loading_never_holds_the_float_model(tiny, tmp_path):
    sizes = dict(num_local_experts=8, intermediate_size=512, hidden_size=512, num_hidden_layers=16)
    config = config_of("mixtral", num_attention_heads=32, num_key_value_heads=8, dtype="bfloat16", **sizes)
    with torch.device("meta"):
        shapes = transformers.MixtralForCausalLM(config).state_dict()
    tensors = {name: torch.full(x.shape, 0.5, dtype=torch.bfloat16) for name, x in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    config.save_pretrained(tmp_path)
    command = [sys.executable, "-c", _MEASURE, tiny("mixtral"), tmp_path]
    peak, held = map(int, subprocess.run(command, capture_output=True, check=True).stdout.split())
    whole = sum(x.nbytes for x in tensors.values())
    assert held < 0.3 * whole and peak < held + 2 * whole / 16
