"""PEFT does to a quantized model what it does to the float model with the same weights."""

import copy

import pytest
import torch
import transformers

from qmoe_kernels import QmoeError
from qmoe_plugin.transformers import QmoeConfig, from_pretrained, quantize_model
from tests.tiny import relative_error, write_tiny
from tests.tiny.families import float_model
from tests.tiny.write import INPUT_IDS, quantized_model

peft = pytest.importorskip("peft")

STACKED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ALL = {"target_modules": "all-linear"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def adapted(model, targets, seed=0):
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **copy.deepcopy(targets)))
    for name, parameter in trainable(model).items():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    return model


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def logits(model):
    with torch.no_grad():
        return model(INPUT_IDS).logits


def assert_same(found, expected):
    assert relative_error(found, expected) < 1e-4


def pair(folder, family, dialect):
    """Ours, and stock transformers' with the weights that the checkpoint stands for."""
    return from_pretrained(write_tiny(folder, family, dialect), dtype="float32"), quantized_model(
        family, dialect
    )[0]


@pytest.mark.parametrize(
    ("family", "dialect", "targets"),
    [
        ("mixtral", "gptq-actorder", ALL),
        slow("gpt_oss", "mxfp4", STACKED),
        slow("qwen3_moe", "ct-nvfp4", {"target_modules": ["gate_proj", "up_proj"]}),
        slow("qwen3_moe", "mxfp8", {"target_modules": r".*\.(q|gate|up|down)_proj"}),
        slow("glm4_moe", "ct-mixed", ALL),
        slow("deepseek_v3", "fp8-block", ALL),
        slow("granitemoe", "ct-nvfp4", STACKED),
        slow("llama4", "ct-mixed", STACKED),
        slow("nemotron_h", "fp8-tensor", {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    ],
)
def test_training_saving_reloading_and_merging(family, dialect, targets, tmp_path):
    ours, stock = (adapted(model, targets) for model in pair(tmp_path / "base", family, dialect))
    assert trainable(ours).keys() == trainable(stock).keys()
    assert any(".experts." in name for name in trainable(ours))
    for model in ours, stock:
        model(INPUT_IDS, labels=INPUT_IDS).loss.backward()
    for name, parameter in trainable(ours).items():
        assert_same(parameter.grad, trainable(stock)[name].grad)
    expected = logits(stock)
    assert_same(logits(ours), expected)
    with ours.disable_adapter(), stock.disable_adapter():
        assert_same(logits(ours), logits(stock))
        assert relative_error(logits(ours), expected) > 0.01

    ours.save_pretrained(tmp_path / "adapter")
    ours, stock = (
        peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
        for model in pair(tmp_path / "base", family, dialect)
    )
    assert_same(logits(stock), expected)
    assert_same(logits(ours), expected)
    merged = ours.merge_and_unload(safe_merge=family == "gpt_oss")
    assert_same(logits(merged), expected)
    merged.save_pretrained(tmp_path / "merged")
    assert_same(logits(from_pretrained(tmp_path / "merged")), expected)


@pytest.mark.slow
def test_two_active_adapters_and_unmerging(tmp_path):
    models = [adapted(model, STACKED) for model in pair(tmp_path, "qwen3_moe", "ct-actorder")]
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("second", peft.LoraConfig(r=2, init_lora_weights=False, **STACKED))
        model.base_model.set_adapter(["default", "second"])
    ours, stock = models
    assert_same(logits(ours), logits(stock))
    ours.merge_adapter()
    ours.unmerge_adapter()
    assert_same(logits(ours), logits(stock))


def test_the_experts_parameters_hold_nothing_and_refuse_other_uses():
    model = quantize_model(float_model("qwen3_moe"), "int4-g64")
    expected, experts = logits(model), model.model.layers[0].mlp.experts
    assert [parameter.numel() for parameter in experts.parameters()] == [0, 0]
    assert not any(name.endswith("_proj") for name in model.state_dict())
    model.load_state_dict(model.state_dict())
    assert torch.equal(logits(copy.deepcopy(model)), expected)
    with pytest.raises(QmoeError, match="cannot be assigned"):
        experts.down_proj.data = torch.ones(4, 192, 320)
    with pytest.raises(QmoeError, match="cannot be replaced"):
        model.model.layers[0].self_attn.q_proj.weight = None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "weight"),
        ({"init_lora_weights": "pissa"}, "WeightInfo"),
        ({"target_modules": ["embed_tokens"]}, "is not supported"),
    ],
)
def test_what_needs_the_float_weight_stops(settings, cause, tmp_path):
    model = from_pretrained(write_tiny(tmp_path, "llama", "mlx"))
    with pytest.raises((AttributeError, TypeError, ValueError), match=cause):
        peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q_proj"]} | settings))


def test_trainer_in_bfloat16_with_checkpointing(tmp_path):
    model = quantize_model(float_model("qwen3_moe").bfloat16(), "int4-g64")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **ALL))
    settings = dict(max_steps=6, learning_rate=1e-2, save_strategy="no", use_cpu=True)
    model.activation_checkpointing_enable()
    data = [{"input_ids": INPUT_IDS[0], "labels": INPUT_IDS[0]}]
    before = model(INPUT_IDS, labels=INPUT_IDS).loss.item()
    transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=data
    ).train()
    assert model(INPUT_IDS, labels=INPUT_IDS).loss < 0.8 * before
    assert all(parameter.any() for name, parameter in trainable(model).items() if ".experts." in name)


@pytest.mark.parametrize("registry", [False, True])
def test_trainer_trains_an_adapter_that_transformers_loads(registry, source, out):
    def through_transformers(folder):
        options = {"quantization_config": QmoeConfig("int4-g64"), "dtype": torch.float32}
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)

    base = through_transformers(source) if registry else from_pretrained(source, "int4-g64", "float32")
    model, data = adapted(base, STACKED), [{"input_ids": INPUT_IDS[0], "labels": INPUT_IDS[0]}]
    options = dict(max_steps=3, learning_rate=0.01, use_cpu=True, gradient_checkpointing=True)
    trainer = transformers.Trainer(model, transformers.TrainingArguments(out, **options), None, data, data)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    assert_same(logits(through_transformers(out / "checkpoint-3")), logits(model))
