"""Calibration, measured losses and budgets."""

import itertools
import json
import random
import shutil
import weakref

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from qmoe_kernels import QmoeError, quantize
from qmoe_kernels.cpu import pages
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.convert.budget import allocate
from qmoe_plugin.convert.job import convert
from qmoe_plugin.convert.own_text import Author
from qmoe_plugin.convert.passes import Passes
from qmoe_plugin.convert.plan import Options, plan
from qmoe_plugin.convert.sensitivity import measure_losses
from qmoe_plugin.evaluate.quality import compare
from qmoe_plugin.evaluate.text import CALIBRATION_SAMPLE, EVALUATION_SAMPLE, read_windows
from qmoe_plugin.loading.recipe import load_recipe
from qmoe_plugin.sizes import parse_size
from qmoe_plugin.transformers import from_pretrained
from tests.convert.folders import Q_PROJ, config_in, files_in, logits_of, matrices_in, tensors_in
from tests.tiny import relative_error
from tests.tiny.families import save_tokenizer


def divergences(source, *folders):
    return [model.kl_divergence for model in compare(source, folders, tokens=1024).models[1:]]


def test_each_step_lowers_the_divergence_on_unseen_text(source, tmp_path):
    convert(source, tmp_path / "plain", "int3-g64", Options(search=False))
    bits = convert(source, tmp_path / "search", "int3-g64", calibration="none").bits_per_weight
    convert(source, tmp_path / "calibrated", "int3-g64", calibration=CALIBRATION_SAMPLE, tokens=1024)
    convert(source, tmp_path / "budget", bits=bits, calibration=CALIBRATION_SAMPLE, tokens=1024)
    found = divergences(source, *(tmp_path / name for name in ("plain", "search", "calibrated", "budget")))
    plain, search, calibrated, budget = found
    assert search < plain and calibrated < 0.5 * search and budget < 0.8 * calibrated


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "llama4", "deepseek_v3", "nemotron_h", "gemma2"])
def test_other_families_calibrate_to_a_budget(family, tiny, out):
    done = convert(tiny(family), out, bits=8, calibration=CALIBRATION_SAMPLE, tokens=300)
    assert 7.8 < done.bits_per_weight <= 8
    assert relative_error(logits_of(out), logits_of(tiny(family))) < 0.05


def test_experts_that_see_no_token_are_still_quantized_well(source, out):
    convert(source, out, "int8-g64", calibration=CALIBRATION_SAMPLE, tokens=2)
    originals = matrices_in(source)
    assert all(
        relative_error(w.dequantize(), originals[x].dequantize()) < 0.01 for x, w in matrices_in(out).items()
    )


@pytest.mark.parametrize(("scheme", "reach"), [("nvfp4", 2688), ("fp8-tensor", 448)])
def test_static_activation_scales_are_set_for_the_largest_input(scheme, reach, source, out):
    convert(source, out, scheme, Options(activations=True), calibration=CALIBRATION_SAMPLE, tokens=200)
    ids = read_windows(CALIBRATION_SAMPLE, open_checkpoint(source), 200).ids
    model = from_pretrained(source, dtype=torch.float32).model
    peak = float(model.layers[0].input_layernorm(model.embed_tokens(ids)).detach().abs().max())
    found = matrices_in(out)["model.layers.0.self_attn.k_proj"].input_scale
    assert float(found) == pytest.approx(peak / reach, rel=0.01)


@pytest.mark.parametrize("module", ["lm_head", "model.embed_tokens", "*.1.mlp.experts.down_proj", "*.v_proj"])
def test_the_losses_predict_the_measured_divergence(module, source, out, tmp_path):
    # Every expert is used, since no gradient shows the router changing its choice.
    source, config = shutil.copytree(source, tmp_path / "source"), config_in(source)
    every = len(open_checkpoint(source).modules()["model.layers.1.mlp.experts.down_proj"])
    (source / "config.json").write_text(json.dumps(config | {"num_experts_per_tok": every}))
    checkpoint, recipe = open_checkpoint(source), tmp_path / "one.yaml"
    recipe.write_text(f"default: float\nmodules: {{'{module}': int5-g64}}")
    ids = read_windows(EVALUATION_SAMPLE, checkpoint, 1024).ids
    trial = plan(checkpoint, load_recipe(recipe), Options())
    losses = measure_losses(checkpoint, trial, ids, torch.device("cpu"), lambda count: None)
    convert(source, out, recipe, calibration="none")
    assert divergences(source, out) == [pytest.approx(sum(losses.values()), rel=0.3)]


def test_a_budget_gives_fewer_bits_to_the_experts_that_matter_less(source, out, tmp_path):
    source, tensors = shutil.copytree(source, tmp_path / "source"), tensors_in(source)
    for name in (name for name in tensors if ".experts.1.down_proj" in name):
        tensors[name] *= 0.01
    save_file(tensors, source / "model.safetensors")
    (tmp_path / "pins.yaml").write_text("default: int4-g64-zp\nembeddings: float")
    convert(source, out, tmp_path / "pins.yaml", bits=5, tokens=512)
    bits = {name: weight.scheme.bits for name, weight in matrices_in(out).items() if ".experts." in name}
    idle, others = ({bits[x] for x in bits if (".experts.1." in x) == wanted} for wanted in (True, False))
    assert max(idle) < min(others)
    assert relative_error(logits_of(out), logits_of(source)) < 0.15


@pytest.mark.parametrize(("family", "is_float"), [("granitemoe", False), ("llama", True)])
def test_only_a_budget_of_single_experts_chooses_the_embedding(family, is_float, tiny, out):
    convert(tiny(family), out, options=Options("compressed-tensors"), bits=8, tokens=64)
    assert matrices_in(out)["model.embed_tokens"].scheme.is_float == is_float


def test_a_budget_measures_a_source_that_is_quantized_already(source, out, tmp_path):
    convert(source, tmp_path / "four", "int4-g64", calibration="none")
    bits = convert(tmp_path / "four", tmp_path / "even", "int3-g64", tokens=512).bits_per_weight
    convert(tmp_path / "four", out, bits=bits, tokens=512)
    even, budget = divergences(tmp_path / "four", tmp_path / "even", out)
    assert budget < even


def test_a_recipe_alone_calibrates_on_the_built_in_text(source, out, tmp_path):
    assert not convert(source, out, "int4-g64", tokens=300).notes
    convert(source, tmp_path / "asked", "int4-g64", calibration="builtin", tokens=300)
    assert files_in(out) == files_in(tmp_path / "asked")
    assert "calibrated on 300 tokens" in (out / "README.md").read_text()


def without_tokenizer(source, monkeypatch):
    for file in source.glob("tokenizer*"):
        file.unlink()


def with_a_damaged_tokenizer(source, monkeypatch):
    (source / "tokenizer.json").write_text("{")


def with_a_broken_last_layer(source, monkeypatch):
    def broken(self, x):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(
        "transformers.Qwen3MoeForCausalLM.forward", lambda self, **x: broken(self.model(**x), x)
    )


def with_no_time(source, monkeypatch):
    monkeypatch.setattr("qmoe_plugin.convert.data._NANOSECONDS_FOR_A_WEIGHT", 1e9)


def with_no_memory(source, monkeypatch):
    monkeypatch.setattr("qmoe_plugin.convert.data.memory_of", lambda device: 100_000)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (without_tokenizer, "has no tokenizer"),
        (with_a_damaged_tokenizer, "cannot be loaded"),
        (with_a_broken_last_layer, "no kernel"),
        (with_no_time, "hours"),
        (with_no_memory, "memory"),
    ],
)
def test_where_it_cannot_it_says_so_and_rounds_without_data(
    change, reason, source, out, tmp_path, monkeypatch
):
    convert(source, tmp_path / "none", "int4-g64", calibration="none")
    change(source := shutil.copytree(source, tmp_path / "source"), monkeypatch)
    [note] = convert(source, out, "int4-g64", tokens=64).notes
    assert "rounded without data" in note and reason in note
    assert files_in(out)["model.safetensors"] == files_in(tmp_path / "none")["model.safetensors"]
    assert "without calibration" in (out / "README.md").read_text()


def test_a_calibration_that_was_asked_for_does_not_give_way(source, out, monkeypatch):
    with_a_broken_last_layer(source, monkeypatch)
    with pytest.raises(QmoeError, match="no kernel"):
        convert(source, out, "int4-g64", calibration="builtin", tokens=64)


def test_a_models_own_text_is_drawn_from_its_distribution(source, tmp_path):
    source, tensors = shutil.copytree(source, tmp_path / "source"), tensors_in(source)
    tensors["lm_head.weight"] *= 5
    save_file(tensors, source / "model.safetensors")
    ids = Author(open_checkpoint(source), torch.device("cpu"), tmp_path, int).write(range(32), 128, int)
    # Past the openings, the surprise of a text that a model wrote is its entropy.
    logs = logits_of(source, ids)[:, 95:-1].log_softmax(-1)
    surprise, entropy = -logs.gather(2, ids[:, 96:, None]).mean(), -(logs.exp() * logs).sum(-1).mean()
    assert abs(surprise - entropy) < 0.2 and entropy < -logs.mean() - 2


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "llama4", "deepseek_v3", "nemotron_h", "gemma2"])
def test_other_families_write_their_own_text(family, tiny, out, tmp_path):
    save_tokenizer(source := shutil.copytree(tiny(family), tmp_path / "source"))
    convert(source, out, "int8-g32", calibration="self", tokens=24)
    assert "24 tokens from `--calibrate self`" in (out / "README.md").read_text()
    assert relative_error(logits_of(out), logits_of(source)) < 0.05


def test_the_copy_that_writes_keeps_no_packed_weight_in_memory(source, tmp_path, monkeypatch):
    allocated, allocate = [], pages.allocate

    def watched(nbytes):
        allocated.append(weakref.ref((memory := allocate(nbytes)).untyped_storage()))
        return memory

    monkeypatch.setattr(pages, "allocate", watched)
    author = Author(open_checkpoint(source), torch.device("cpu"), tmp_path, int)
    assert allocated and not any(storage() is not None for storage in allocated)
    assert author.write(range(1), 4, int).shape == (1, 4)


def test_a_fifth_of_a_models_own_text_is_the_built_in_one(source, tmp_path):
    ids = Passes(open_checkpoint(source), torch.device("cpu"), tmp_path, None).own_text(10 * 128)
    text = AutoTokenizer.from_pretrained(source).decode(ids[8:].flatten())
    assert ids.shape == (10, 128) and CALIBRATION_SAMPLE.read_text("utf-8").startswith(text)


@pytest.mark.parametrize("format", ["mlx", "compressed-tensors"])
def test_a_size_is_met_and_the_saved_recipe_gives_the_same_checkpoint(format, source, out, tmp_path):
    convert(source, out, options=Options(format), size=700_000, tokens=256, calibration="none")
    written = files_in(out)
    assert 640_000 < sum(map(len, written.values())) <= 700_000
    convert(source, tmp_path / "again", out / "qmoe-recipe.yaml", calibration="none")
    assert files_in(tmp_path / "again")["model.safetensors"] == written["model.safetensors"]


def test_bits_count_every_tensor_and_a_recipe_pins_what_it_names(source, out, tmp_path):
    (tmp_path / "pins.yaml").write_text("default: int4-g64-sym\nmodules: {'*.q_proj': nvfp4}")
    convert(source, out, tmp_path / "pins.yaml", bits=5, tokens=256)
    parameters = sum(x.numel() for x in tensors_in(source).values())
    assert 4.9 < 8 * sum(x.nbytes for x in tensors_in(out).values()) / parameters <= 5
    for name, weight in matrices_in(out).items():
        assert not name.endswith("_proj") or weight.scheme.name.endswith(
            "nvfp4" if "q_proj" in name else "-sym"
        )


@pytest.mark.parametrize("seed", range(5))
def test_allocation_is_close_to_the_best_of_all(seed):
    generator, widths = random.Random(seed), (2, 3, 4, 6, 8)
    groups = [(generator.randint(1, 4), generator.lognormvariate(0, 2)) for _ in range(6)]
    sizes = [{bits: count * bits for bits in widths} for count, _ in groups]
    losses = [{bits: cost / 4**bits for bits in widths} for _, cost in groups]

    def total(tables, picked):
        return sum(table[bits] for table, bits in zip(tables, picked, strict=True))

    room = total(sizes, [4] * 6)
    best = min(total(losses, x) for x in itertools.product(widths, repeat=6) if total(sizes, x) <= room)
    picked = allocate(sizes, losses, room)
    assert total(sizes, picked) <= room and total(losses, picked) <= 1.2 * best


def test_sizes():
    assert [parse_size(x) for x in ("700MB", "1.5 GiB", "2g", "64B")] == [7 * 10**8, 3 * 2**29, 2 * 10**9, 64]
    for text in ("700", "1,5GB", "-1GB", "big", "700 MB MB"):
        with pytest.raises(QmoeError, match="is not a size"):
            parse_size(text)


def test_the_built_in_samples_share_no_passage():
    first, second = (
        {tuple(words[n : n + 6]) for n in range(len(words))}
        for words in (path.read_text("utf-8").split() for path in (CALIBRATION_SAMPLE, EVALUATION_SAMPLE))
    )
    assert not first & second


def test_with_no_data_a_small_column_in_v_matters_in_q_but_one_in_o_does_not(source, out, tmp_path):
    source, tensors = shutil.copytree(source, tmp_path / "source"), tensors_in(source)
    tensors[f"{Q_PROJ.replace('q_', 'v_')}.weight"][:, 7] *= 0.2
    output = Q_PROJ.replace("q_", "o_")
    tensors[f"{output}.weight"][:, :32] *= 0.2
    save_file(tensors, source / "model.safetensors")
    convert(source, out, "int4-g64", calibration="none")
    errors = (matrices_in(out)[Q_PROJ].dequantize() - tensors[f"{Q_PROJ}.weight"]).square().mean(0)
    assert errors[7] < 0.2 * errors.median()
    even = quantize(tensors[f"{output}.weight"], "int4-g64", search=True)
    assert torch.equal(matrices_in(out)[output].codes, even.codes)
