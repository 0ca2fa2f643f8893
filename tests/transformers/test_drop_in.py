"""What people do with a transformers model, done to a quantized one."""

import copy
import io
import json
import pickle

import pytest
import torch
import transformers

import qmoe_plugin as qmoe
from qmoe_kernels import QmoeError
from qmoe_kernels.schemes import FLOAT, get_scheme
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.loading.recipe import Recipe
from tests.checkpoint.published import all_matrices
from tests.tiny import CASES
from tests.tiny.write import INPUT_IDS, quantized_model
from tests.transformers.outputs import assert_close, assert_matches, logits_of

# Between them: a tied head, quantized routers, expert biases, a scaled embedding and Llama 4's block.
VARIED = ["granitemoe", "gpt_oss", "llama4", "gemma2"]


@pytest.fixture
def load(tiny):
    return lambda family, dialect="mlx": qmoe.from_pretrained(tiny(family, dialect), dtype=torch.float32)


@pytest.mark.parametrize("family", [*VARIED, "deepseek_v3"])
def test_generate_gives_the_stock_models_tokens(family, load):
    prompts, mask = INPUT_IDS.view(2, 12), torch.ones(2, 12, dtype=torch.int64)
    mask[1, :5] = 0
    options = dict(attention_mask=mask, max_new_tokens=6, do_sample=False, pad_token_id=0)
    expected = quantized_model(family, "mlx")[0].generate(prompts, **options)
    assert torch.equal(load(family).generate(prompts, **options), expected)


def test_the_generation_config_is_kept(tiny, tmp_path):
    model = qmoe.from_pretrained(tiny("mixtral"), "int4-g64")
    model.generation_config.eos_token_id = [5, 6]
    model.save_pretrained(tmp_path)
    assert qmoe.from_pretrained(tmp_path).generation_config.eos_token_id == [5, 6]


@pytest.mark.parametrize("family", VARIED)
def test_copies_and_casts(family, load, tiny):
    model = load(family)
    expected, twin = logits_of(model), copy.deepcopy(model)
    assert torch.equal(logits_of(pickle.loads(pickle.dumps(model))), expected)
    assert model.to(torch.bfloat16).dtype == model.lm_head.weight.dtype == torch.bfloat16
    assert_matches(model, tiny(family, "mlx"))
    assert torch.equal(logits_of(twin), expected)
    assert {x.device.type for x in (*twin.to("meta").parameters(), *twin.buffers())} == {"meta"}


@pytest.mark.gpu
def test_moving_between_devices(load, tiny):
    model = load("granitemoe")
    expected = logits_of(model)
    assert_matches(model.cuda(), tiny("granitemoe", "mlx"))
    assert torch.equal(logits_of(model.cpu()), expected)


@pytest.mark.parametrize("family", VARIED)
def test_state_dict_round_trip(family, tiny, monkeypatch):
    source, file = qmoe.from_pretrained(tiny(family), "int4-g64", torch.float32), io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    monkeypatch.setenv("QMOE_BACKEND", "reference")
    fresh = transformers.AutoModelForCausalLM.from_config(source.config)
    qmoe.quantize_model(fresh, "int4-g64").eval().load_state_dict(torch.load(file, weights_only=True))
    torch.testing.assert_close(dict(fresh.state_dict()), dict(source.state_dict()), rtol=0, atol=0)
    assert_close(logits_of(fresh), logits_of(source))


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *((family, "aot_eager") for family in VARIED),
        pytest.param("granitemoe", "inductor", marks=pytest.mark.slow),
    ],
)
def test_compile_as_one_graph(family, backend, load):
    torch.compiler.reset()
    model = load(family)
    with torch.no_grad():
        found = torch.compile(model, fullgraph=True, backend=backend)(INPUT_IDS, use_cache=False).logits
    assert_close(found, logits_of(model))


@pytest.mark.parametrize(
    ("family", "dialect"), [("gpt_oss", "mxfp4"), ("llama4", "modelopt-fp8"), ("mixtral", "gptq-actorder")]
)
def test_gradients_are_the_stock_models(family, dialect, load):
    ours, theirs = load(family, dialect), quantized_model(family, dialect)[0]
    for model in (ours, theirs):
        model(INPUT_IDS, labels=INPUT_IDS).loss.backward()
    trained = {name: parameter for name, parameter in ours.named_parameters() if parameter.requires_grad}
    assert any(name.endswith(("router.weight", "gate.weight")) for name in trained)
    for name, parameter in trained.items():
        expected = theirs.get_parameter(name).grad
        torch.testing.assert_close(parameter.grad, expected, rtol=0, atol=2e-3 * float(expected.abs().max()))


@pytest.mark.parametrize(("family", "dialect"), [case for case in CASES if "actorder" not in case[1]])
def test_saving_keeps_every_value(family, dialect, load, tiny, tmp_path):
    load(family, dialect).save_pretrained(tmp_path, max_shard_size="1MB")
    before, after = (all_matrices(open_checkpoint(folder)) for folder in (tiny(family, dialect), tmp_path))
    assert before.keys() == after.keys()
    for name, weight in before.items():
        torch.testing.assert_close(
            after[name].read().dequantize(), weight.read().dequantize(), rtol=3e-7, atol=0
        )
    assert_matches(qmoe.from_pretrained(tmp_path), tiny(family, dialect))


@pytest.mark.parametrize(
    ("scheme", "format", "dialect"),
    [("int4-g64", None, "mlx"), ("nvfp4", None, "compressed-tensors"), ("mxfp4", "mlx", "mlx")],
)
def test_saving_a_model_quantized_in_memory(scheme, format, dialect, tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("granitemoe"), dtype=torch.bfloat16)
    qmoe.quantize_model(model, scheme).save_pretrained(tmp_path, format=format)
    assert open_checkpoint(tmp_path).dialect == dialect
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["GraniteMoeForCausalLM"]
    if dialect != "mlx":  # The embedding is saved as the source has it.
        model = qmoe.from_pretrained(tiny("granitemoe"), Recipe(get_scheme(scheme), FLOAT), torch.bfloat16)
    torch.testing.assert_close(
        logits_of(qmoe.from_pretrained(tmp_path)), logits_of(model), rtol=0.02, atol=0.01
    )


@pytest.mark.parametrize(
    ("dialect", "options", "cause"),
    [
        ("gptq-actorder", {}, "act-order"),
        ("mlx", {"format": "fp8"}, "fp8 cannot hold"),
        ("mlx", {"variant": "x"}, "`variant`"),
    ],
)
def test_what_cannot_be_saved_is_refused_and_writes_nothing(dialect, options, cause, load, tmp_path):
    with pytest.raises(QmoeError, match=cause):
        load("mixtral", dialect).save_pretrained(tmp_path, **options)
    assert not list(tmp_path.iterdir())
