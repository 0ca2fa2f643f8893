"""transformers' own ways to load, count, generate and train."""

import pickle
import shutil

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import qmoe_plugin as qmoe
from qmoe_kernels import QmoeError
from qmoe_kernels.compat import TorchDispatchMode
from tests.convert.folders import config_in, tensors_in
from tests.tiny import FAMILIES
from tests.tiny.write import INPUT_IDS, quantized_model
from tests.transformers.outputs import logits_of


def through_transformers(folder, recipe, **options):
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=qmoe.QmoeConfig(recipe), **options
    )


either_way = pytest.mark.parametrize("load", [qmoe.from_pretrained, through_transformers])
VARIED = ["granitemoe", "gpt_oss", "llama4", "gemma2"]
families = pytest.mark.parametrize(
    "family", [x if x in VARIED else pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES]
)


@families
def test_num_parameters_is_the_float_models(family, tiny):
    ours, stock = qmoe.from_pretrained(tiny(family, "mlx")), quantized_model(family, "mlx")[0]
    for excluded in (False, True):
        assert ours.num_parameters(False, excluded) == stock.num_parameters(False, excluded)
    trainable = sum(x.numel() for x in ours.parameters() if x.requires_grad)
    assert ours.num_parameters(only_trainable=True) == trainable


@families
def test_the_registry_gives_the_same_model(family, tiny, tmp_path):
    ours = qmoe.from_pretrained(tiny(family), "int4-g32-sym")
    model, report = through_transformers(tiny(family), "int4-g32-sym", output_loading_info=True)
    assert not any(report.values()) and not model.training
    assert torch.equal(logits_of(pickle.loads(pickle.dumps(model))), logits_of(ours))
    model.save_pretrained(tmp_path / "a")
    ours.save_pretrained(tmp_path / "b")
    assert config_in(tmp_path / "a") == config_in(tmp_path / "b")
    torch.testing.assert_close(tensors_in(tmp_path / "a"), tensors_in(tmp_path / "b"), rtol=0, atol=0)


def test_the_registry_never_stacks_float_experts(source):
    stock = AutoModelForCausalLM.from_pretrained(source).model.layers[0].mlp.experts
    shapes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
                shapes.add(result.shape)
            return result

    with Watch():
        through_transformers(source, "int4-g64")
    assert stock.down_proj.shape[1:] in shapes
    assert not shapes & {stock.gate_up_proj.shape, stock.down_proj.shape}


def test_the_registry_keeps_transformers_options(source):
    settings = transformers.GenerationConfig(max_new_tokens=3)
    model = through_transformers(source, "nvfp4", generation_config=settings, num_experts_per_tok=1)
    assert model.generation_config.max_new_tokens == 3 and model.model.layers[0].mlp.gate.top_k == 1


def test_what_the_registry_refuses(source, out):
    with pytest.raises(QmoeError, match="int9"):
        qmoe.QmoeConfig("int9")
    shutil.copytree(source, out)
    shutil.copy(out / "model.safetensors", out / "model.other.safetensors")
    with pytest.raises(QmoeError, match=r"not model\.other\.safetensors"):
        through_transformers(out, "int4-g64", variant="other")
    with pytest.raises(QmoeError, match=r"score\.weight"):
        transformers.AutoModelForSequenceClassification.from_pretrained(
            source, quantization_config=qmoe.QmoeConfig("int4-g64")
        )


@either_way
@pytest.mark.parametrize("device_map", ["auto", "cpu", {"model": "cpu", "lm_head": torch.device("cpu")}])
def test_the_usual_arguments(load, device_map, source):
    options = dict(attn_implementation="eager", torch_dtype=torch.float16, token=False, local_files_only=True)
    model = load(source, "int4-g64", device_map=device_map, **options)
    assert model.device.type == ("cuda" if device_map == "auto" and torch.cuda.is_available() else "cpu")
    output = model(INPUT_IDS.to(model.device), output_attentions=True)  # Only eager attention gives them.
    assert output.logits.dtype == torch.float16 and len(output.attentions) == model.config.num_hidden_layers


@either_way
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "one device"),
        ({"device_map": {"model": "cpu", "lm_head": "meta"}}, "one device"),
        ({"torch_dtype": torch.float64}, "float64"),
        ({"attn_implementation": "quick"}, "quick"),
    ],
)
def test_bad_arguments_are_named(load, options, cause, source):
    with pytest.raises(ValueError, match=cause):
        load(source, "int4-g64", **options)


@pytest.mark.parametrize(
    "options", [{"device": "cpu", "device_map": "cpu"}, {"dtype": "float32", "torch_dtype": "float16"}]
)
def test_two_names_for_one_thing(options, source):
    with pytest.raises(QmoeError, match=".*".join(options)):
        qmoe.from_pretrained(source, **options)


@either_way
def test_pipeline(load, source):
    model, tokenizer = load(source, "int4-g64"), transformers.AutoTokenizer.from_pretrained(source)
    options = dict(max_new_tokens=4, do_sample=False)
    expected = model.generate(tokenizer("a b c", return_tensors="pt").input_ids, **options)
    generator = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    assert (
        generator("a b c", return_tensors=True, **options)[0]["generated_token_ids"] == expected[0].tolist()
    )


@either_way
def test_trainer_trains_saves_and_resumes(load, source, out):
    def trainer():
        options = dict(max_steps=4, save_steps=2, learning_rate=0.01, use_cpu=True, disable_tqdm=True)
        data = [{"input_ids": INPUT_IDS[0], "labels": INPUT_IDS[0]}]
        model = load(source, "int4-g64", dtype=torch.float32)
        return transformers.Trainer(model, transformers.TrainingArguments(out, **options), None, data, data)

    first, second = trainer(), trainer()
    before = first.evaluate()["eval_loss"]
    first.train()
    assert first.evaluate()["eval_loss"] < before
    expected = logits_of(first.model)
    torch.testing.assert_close(logits_of(qmoe.from_pretrained(out / "checkpoint-4")), expected)
    second.train(str(out / "checkpoint-2"))
    torch.testing.assert_close(logits_of(second.model.eval()), expected)
