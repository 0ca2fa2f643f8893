"""`from_pretrained` under a budget."""

import copy
import logging
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import qmoe_plugin as qmoe
from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.evaluate import room
from qmoe_plugin.loading import offload
from qmoe_plugin.loading.builder import Builder
from tests.tiny.write import INPUT_IDS

FIXTURES = Path(__file__).parents[1] / "fixtures" / "checkpoints"


def expert_bytes(folder):
    return sum(weight.nbytes for part in open_checkpoint(folder).projections() for weight in part.weights)


def least_budget(folder, **options):
    with pytest.raises(QmoeError, match="too small for one step") as refusal:
        qmoe.from_pretrained(folder, expert_memory=1, **options)
    return re.search(r'the least that works is expert_memory="(\w+)"', str(refusal.value))[1]


def outputs(model):
    """A prompt's logits as in training, and those of each step of generating."""
    ids = INPUT_IDS % model.config.get_text_config().vocab_size
    steps = model.generate(ids[:, :4], max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    return [model(ids).logits, *steps.logits]


def assert_same(model, resident):
    torch.testing.assert_close(outputs(model), outputs(resident), rtol=0, atol=0)


@pytest.mark.parametrize(
    "case",
    [
        *("qwen3moe-gptq-actorder", "qwen3moe-modelopt-nvfp4", "qwen3moe-autoround-mixed"),
        *(("gpt_oss", "mxfp4"), ("qwen2_moe", "ct-mixed"), ("llama4", "modelopt-fp8")),
    ],
    ids=str,
)
def test_the_least_budget_gives_the_resident_logits(tiny, case, monkeypatch):
    folder = FIXTURES / case if isinstance(case, str) else tiny(*case)
    monkeypatch.setattr(offload, "_RUN_BYTES", 1 << 15)
    model = qmoe.from_pretrained(folder, expert_memory=least_budget(folder))
    assert_same(model, qmoe.from_pretrained(folder))
    assert model.expert_cache.traffic.misses and model.expert_cache.nbytes <= model.expert_cache.budget


def test_a_second_start_reads_no_layer_and_follows_the_checkpoint(tiny, tmp_path, cache_dir, monkeypatch):
    folder = shutil.copytree(tiny("qwen3_moe"), tmp_path / "model")
    options = {"recipe": "int4-g64", "expert_memory": expert_bytes(folder) // 8}
    qmoe.from_pretrained(folder, **options)
    built, banks = [], Builder.banks
    with monkeypatch.context() as patch:
        patch.setattr(
            Builder, "banks", lambda self, share: (built.extend(share.places), banks(self, share))[1]
        )
        again = qmoe.from_pretrained(folder, **options)
    assert built == [0]
    assert_same(again, qmoe.from_pretrained(folder, "int4-g64"))

    before, tensors = sorted(cache_dir.rglob("*")), load_file(folder / "model.safetensors")
    save_file(
        {k: -v if ".experts." in k else v.clone() for k, v in tensors.items()}, folder / "model.safetensors"
    )
    assert_same(qmoe.from_pretrained(folder, **options), qmoe.from_pretrained(folder, "int4-g64"))
    assert sorted(cache_dir.rglob("*")) == before
    options["recipe"] = "int4-g32"
    assert_same(qmoe.from_pretrained(folder, **options), qmoe.from_pretrained(folder, "int4-g32"))
    options["recipe"] = recipe = tmp_path / "single.yaml"
    recipe.write_text("default: int4-g32\nmodules: {'*.experts.1': int3-g32}")
    assert_same(qmoe.from_pretrained(folder, **options), qmoe.from_pretrained(folder, recipe))


def test_it_saves_copies_and_logs(tiny, tmp_path, caplog):
    folder = tiny("qwen3_moe", "mlx")
    with caplog.at_level(logging.INFO, "qmoe"):
        model = qmoe.from_pretrained(folder, expert_memory=expert_bytes(folder) // 2)
    assert re.search(r"of experts are in .*experts.*, behind .* of RAM with slots for \d+ of", caplog.text)
    model.save_pretrained(tmp_path / "saved")
    for other in (qmoe.from_pretrained(tmp_path / "saved"), copy.deepcopy(model)):
        assert other.expert_cache is None
        assert_same(model.to("cpu"), other)
    assert model.expert_cache is not None


def test_nothing_is_written_unasked(tiny, cache_dir, monkeypatch):
    folder = tiny("qwen3_moe", "mlx")
    assert qmoe.from_pretrained(folder, expert_memory=expert_bytes(folder)).expert_cache is None
    monkeypatch.setattr(room, "free_host_memory", lambda ranks: expert_bytes(folder))
    with pytest.raises(QmoeError, match=r'do not fit .* With expert_memory="\d+kB", qmoe writes them to'):
        qmoe.from_pretrained(folder)
    with pytest.raises(QmoeError, match="the budget for experts is more than"):
        qmoe.from_pretrained(folder, expert_memory=expert_bytes(folder) - 1)
    with pytest.raises(QmoeError, match="give a recipe as well as expert_memory"):
        qmoe.from_pretrained(tiny("qwen3_moe"))
    assert not cache_dir.exists()


def test_a_disk_that_is_too_small_is_refused_at_once(tiny, cache_dir, monkeypatch):
    folder = tiny("qwen3_moe", "mlx")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(QmoeError, match=r"the experts need .* but 0.001 MB are free"):
        qmoe.from_pretrained(folder, expert_memory=expert_bytes(folder) // 2)
    assert not cache_dir.exists()


def test_a_24_gb_card_holds_20_gb_of_experts_or_else_a_cache_of_15(monkeypatch):
    gb, card = 10**9, SimpleNamespace(is_integrated=False)
    answers = {"mem_get_info": (23 * gb, 24 * gb), "get_device_properties": card}
    for name, answer in (answers | {"memory_allocated": 0, "memory_reserved": 0}).items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    given = torch.device("cuda"), gb, room.KvCache.of(100_000, 40_000), 0.95
    most, budget, _ = room.room_for_experts(*given)
    assert (most, budget) == (24 * gb * 0.95 - 0.5 * gb - gb - gb - 4096 * 100_000, 14.8 * gb)
    card.is_integrated = True
    assert room.room_for_experts(*given).most > 1000 * gb


@pytest.mark.parametrize("size", ["plenty", "4", -1, 0.25, True])
def test_a_budget_must_be_a_size(size):
    with pytest.raises(QmoeError, match=r"expert_memory: .* is not a size"):
        qmoe.from_pretrained("/nowhere", expert_memory=size)
