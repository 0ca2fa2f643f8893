"""The GPU's cache of experts. Without a GPU its kernels run in the interpreter."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import qmoe_plugin as qmoe
from qmoe_kernels import QmoeError, selfcheck
from qmoe_kernels.backends import use_backend
from qmoe_kernels.offload.pinned import backend
from qmoe_kernels.offload.pinned import shelf as store
from qmoe_kernels.offload.pinned.cache import PinnedCache
from qmoe_kernels.ops.masked_moe import masked_moe
from qmoe_kernels.protocol.operands import FP8_GROUP
from qmoe_kernels.selfcheck.offloaded import check_cache, sample_cache
from qmoe_kernels.triton.launching.launch import INTERPRETED, assuming, recording, target_of
from qmoe_kernels.triton.passes import caching
from qmoe_plugin.loading.offload import Room
from qmoe_plugin.transformers import offloading
from tests.offload.layers import batch, behind, random_layer
from tests.offload.test_models import expert_bytes
from tests.tiny.families import random_model

DEVICE = torch.device("cpu" if INTERPRETED else "cuda:0")
INT4 = ["int4-g64"] * 3


@pytest.fixture(autouse=True)
def on_triton():
    with use_backend("triton"), assuming(replace(target_of(DEVICE), processors=2)):
        yield


@pytest.fixture
def unchecked(monkeypatch):
    """The check after loading has its own tests."""
    monkeypatch.setattr(selfcheck, "_run", lambda *_: [])
    monkeypatch.setattr(selfcheck, "_checked", set())


def layers_behind(count, room, schemes=INT4, **options):
    layers = [random_layer(schemes, 6, device=DEVICE, **options) for _ in range(count)]
    return layers, behind(cache := PinnedCache(DEVICE, 0), layers, room), cache


@pytest.mark.parametrize(("experts", "seed"), [(5, 0), (12, 1), pytest.param(130, 2, marks=pytest.mark.slow)])
def test_the_kernels_follow_the_plain_policy(experts, seed):
    check_cache(DEVICE, experts, 24, seed)


@pytest.mark.parametrize(
    ("schemes", "options"),
    [
        (INT4, {}),
        (["fp8-block"] * 3, {"inputs": FP8_GROUP, "quantize_activations": True, "inner": 128}),
        (["int4-g64", "mxfp4", "int4-g64"], {}),
    ],
    ids=["int4", "input scales", "in stages"],
)
def test_results_are_the_resident_ones(unchecked, schemes, options):
    (layer,), (twin,), cache = layers_behind(1, 9.5, schemes, **options)
    for tokens in (1, 1, 4, 1):
        inputs = batch(layer, tokens, top_k=2)
        assert torch.equal(twin(*inputs), layer(*inputs))
    cache.finish()
    assert cache.shelves[0].slots == 3 and cache.nbytes <= cache.budget
    assert cache.traffic.hits and cache.traffic.misses


def test_a_prompt_moves_each_expert_once_and_a_layer_ahead(unchecked, monkeypatch):
    monkeypatch.setattr(backend, "PROMPT_ROWS", 1)
    layers, twins, cache = layers_behind(5, 27.9)
    size, inputs = cache.shelves[0].expert_bytes, batch(layers[0], 3, top_k=2)
    assert [shelf.slots for shelf in cache.shelves] == [3] * 5
    for number in range(3):
        assert torch.equal(twins[number](*inputs), layers[number](*inputs))
        cache.finish()
        assert cache.traffic == (0, 6 * (number + 1), 6 * (number + 2) * size)
    # Out of turn, and now with half of its experts in their slots.
    assert torch.equal(twins[0](*inputs), layers[0](*inputs))
    cache.finish()
    assert cache.shelves[0].traffic == (3, 9, 9 * size)


def test_masked_batches_and_gradients(unchecked):
    (layer,), (twin,), _ = layers_behind(1, 8.5)
    x, index, shares = batch(layer, 2, top_k=2)
    rows, counts = x.expand(6, 2, -1).contiguous(), torch.tensor([0, 2, 0, 0, 1, 0], device=DEVICE)
    found = []
    for each in (twin, layer):
        masked = masked_moe(torch.zeros_like(rows), rows, counts, 1, *each.banks[0].weights)
        found.append([masked, *torch.autograd.grad(each(x.requires_grad_(), index, shares).sum(), x)])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_it_traces_whole_and_the_host_never_looks_at_a_routing(unchecked):
    (layer,), (twin,), _ = layers_behind(1, 9.5)
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 1):
        inputs = batch(layer, tokens, top_k=2)
        assert torch.equal(compiled(*inputs), layer(*inputs))
    for tokens in (1, 9, 512):
        with recording() as resident:
            layer(*batch(layer, tokens, top_k=2))
        with recording() as cached, torch.profiler.profile() as profile:
            twin(*batch(layer, tokens, top_k=2))
        assert not {"aten::item", "aten::nonzero"} & {event.name for event in profile.events()}
        assert [launch.kernel for launch in cached[:2]] == [caching._plan, caching._move]
        assert [(x.kernel, x.grid, x.arguments[-1]) for x in cached[2:]] == [
            (x.kernel, x.grid, x.arguments[-1]) for x in resident
        ]


@pytest.mark.parametrize("capturing", [False, True])
def test_the_second_stream_is_joined_before_its_bank_runs_or_a_capture_can_end(monkeypatch, capturing):
    events, cache = [], sample_cache(DEVICE, 4, 2)

    def stream(name):
        return SimpleNamespace(
            name=name, wait_stream=lambda other: events.append(f"{name} waits for {other.name}")
        )

    streams, cache._second = [stream("main")], stream("second")

    @contextmanager
    def using(other):
        streams.append(other)
        yield
        streams.pop()

    monkeypatch.setattr(torch.cuda, "stream", using)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: streams[-1])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    monkeypatch.setattr(
        cache, "bring", lambda shelf, *_: events.append(f"{streams[-1].name} brings {shelf.number}")
    )
    for shelf in cache.shelves[-2:]:
        with cache.serving():
            cache.send_ahead(shelf)
            events.append(f"{shelf.number} computes")
        events.append("attention")
    join, attention = ["main waits for second"], ["attention"]
    between = join + attention if capturing else attention + join
    assert events == [
        "second waits for main",
        "second brings 5",
        "4 computes",
        *between,
        "5 computes",
        "attention",
    ]


def test_the_store_is_pinned_in_whole_pages_and_never_unpinned_during_a_capture(monkeypatch):
    calls, statuses, capturing = [], [0, 0, 2], [False, True]
    driver = SimpleNamespace(
        cudaHostRegister=lambda *given: (calls.append(given), statuses.pop(0))[1],
        cudaHostUnregister=calls.append,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: calls.append("wait"))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing.pop(0))
    memory, gpu = store.host_bytes(5000), torch.device("cuda")
    for _ in range(2):
        store._pin(memory, gpu, owner=set())
    registered = memory.data_ptr(), 8192, 3
    assert calls == [registered, "wait", memory.data_ptr(), registered] and memory.data_ptr() % 4096 == 0
    with pytest.raises(QmoeError, match="would not pin 8,192 more bytes"):
        store._pin(memory, gpu, owner=set())


def test_the_check_after_loading_catches_a_cache_that_moves_wrongly(monkeypatch):
    monkeypatch.setattr(selfcheck, "_checked", set())
    monkeypatch.setattr(selfcheck, "_run_resident", lambda *_: [])
    _, (twin,), cache = layers_behind(1, 9.5)
    trials = twin.trials(torch.bfloat16, 2)
    cache.shelves[0].places.fields[0, 0] //= 2
    with pytest.raises(QmoeError, match="offloaded experts give other results than resident ones"):
        selfcheck.check(trials)
    cache.shelves[0].empty()
    with (
        monkeypatch.context() as patch,
        pytest.raises(QmoeError, match="the cache of 6 experts fills a slot"),
    ):
        patch.setattr(caching, "move", lambda *_: None)
        selfcheck.check(trials)
    selfcheck.check(trials)


def test_a_model_that_does_not_fit_is_offloaded_unasked(unchecked, tiny, monkeypatch, caplog, cache_dir):
    folder = tiny("qwen3_moe", "mlx")
    total, resident = expert_bytes(folder), qmoe.from_pretrained(folder, device=DEVICE)

    def load(*shares):
        monkeypatch.setattr(
            offloading, "room_for_experts", lambda *_: Room(*(int(x * total) for x in shares))
        )
        return qmoe.from_pretrained(folder, device=DEVICE)

    model = load(0.9, 0.8, 9)
    assert "so they are offloaded" in caplog.text and "in pinned host memory" in caplog.text
    assert (
        isinstance(model.expert_cache.shelves[0], store.PinnedShelf)
        and model.expert_cache.nbytes <= 0.8 * total
    )
    ours, theirs = (each.model.layers[1].mlp.experts for each in (model, resident))
    assert torch.equal(ours(*(inputs := batch(theirs, 1, top_k=2))), theirs(*inputs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    with pytest.raises(QmoeError, match="even one layer at a time"):
        load(0.1, 0.1, 9)
    with pytest.raises(QmoeError, match="must be in host memory"):
        load(0.9, 0.8, 0.1)
    assert not cache_dir.exists()


def test_layers_that_the_host_has_no_room_for_stay_on_the_device(unchecked, tmp_path, monkeypatch):
    model = random_model("qwen3_moe", num_hidden_layers=6, hidden_size=128, moe_intermediate_size=128)
    model.bfloat16().save_pretrained(tmp_path / "model")
    layer = expert_bytes(tmp_path / "model") * 9 // 32 // 6
    monkeypatch.setattr(offloading, "room_for_experts", lambda *_: Room(0, 0, int(4.5 * layer)))
    model = qmoe.from_pretrained(tmp_path / "model", "int4-g64", device=DEVICE, expert_memory=5 * layer)
    backends = [each.mlp.experts.banks[0].down.spec.backend for each in model.model.layers]
    assert backends == ["offload.pinned"] * 4 + ["triton"] * 2
    assert layer < model.expert_cache.nbytes <= 3 * layer
