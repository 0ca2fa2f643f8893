"""Experts on disk give the bits of resident ones, or an error."""

import errno
import os
import threading

import numpy as np
import pytest
import torch

from qmoe_kernels import Adapter, Factors, QmoeError
from qmoe_kernels.offload.disk import files, pool, reads
from qmoe_kernels.offload.disk.cache import DiskCache
from qmoe_kernels.offload.disk.foresight import Foresight
from qmoe_kernels.offload.policy import Policy
from tests.offload.layers import batch, behind, random_layer, store

CPU = torch.device("cpu")
INT4 = ["int4-g64"] * 3


@pytest.fixture
def new_cache(cache_dir):
    return lambda source="a": DiskCache(CPU, 0, cache_dir, source)


@pytest.fixture(params=["kernel", "threads"])
def either_reads(request, monkeypatch):
    if request.param == "threads":
        monkeypatch.setattr(pool, "open_reads", lambda direct, memory: reads.ThreadedReads(memory))


def test_the_policy_keeps_what_is_used_often_and_never_evicts_a_hit():
    policy = Policy(5, 2)

    def step(*experts, admit_all=False):
        evicted = policy.step(np.isin(np.arange(5), experts), admit_all)
        return policy.held.nonzero()[0].tolist(), sorted(evicted)

    assert step(0, 1) == step(0, 1) == step(0) == ([0, 1], [])
    assert step(2) == ([0, 1], [])
    assert step(2) == ([0, 2], [1])
    assert step(0, 1, 2, 3, 4) == ([0, 2], [])
    assert step(3, 4, admit_all=True) == ([3, 4], [0, 2])


@pytest.mark.parametrize("room", [3.5, 15])
@pytest.mark.parametrize(
    ("schemes", "dtype", "options"),
    [
        (INT4, torch.bfloat16, {}),
        (["int3-g32", "int3-g32", "int8-g64-zp"], torch.float32, {"weight_on_input": True}),
        (["nvfp4"] * 3, torch.float16, {"hidden": 112, "inner": 48}),
        (["fp8-channel", "fp8-channel", "float"], torch.bfloat16, {"hidden": 70, "inner": 35}),
        (["int4-g64", "mxfp4", "nvfp4"], torch.bfloat16, {}),
    ],
    ids=str,
)
def test_results_are_the_resident_ones(new_cache, schemes, dtype, options, room):
    layers, cache = [random_layer(schemes, **options) for _ in range(2)], new_cache()
    twins = behind(cache, layers, room)
    for tokens in (1, 1, 70, 1, 2, 1, 16, 1):
        for layer, twin in zip(layers, twins, strict=True):
            inputs = batch(layer, tokens, dtype=dtype)
            assert torch.equal(twin(*inputs), layer(*inputs))
    assert cache.nbytes <= cache.budget
    assert cache.traffic.misses and (cache.traffic.hits or room < 8)


def test_a_step_reads_each_missing_expert_once(new_cache, either_reads):
    layer, cache = random_layer(INT4), new_cache()
    (twin,) = behind(cache, [layer], 8.9)
    (shelf,) = cache.shelves
    inputs = batch(layer, 512, top_k=8)
    for _ in range(2):
        assert torch.equal(twin(*inputs), layer(*inputs))
    assert shelf.slots == 4
    assert cache.traffic == (4, 12 + 8, (12 + 8) * shelf.expert_bytes)


def test_misses_are_under_way_while_the_hits_compute(new_cache, monkeypatch):
    arrive = threading.Event()
    read_into = reads.read_into
    monkeypatch.setattr(pool, "open_reads", lambda direct, memory: reads.ThreadedReads(memory))
    cache = new_cache()
    behind(cache, [random_layer(INT4)], 12.9)
    with cache.serving():
        list(cache.pool.waves(cache.shelves[0], np.arange(12) == 7, (0, 1)))
        monkeypatch.setattr(reads, "read_into", lambda *read: arrive.wait(60) and read_into(*read))
        waves = cache.pool.waves(cache.shelves[0], np.isin(np.arange(12), (2, 7, 9)), (0, 1))
        assert (next(waves), len(cache.pool._pending)) == ([7], 4)
        arrive.set()
        assert [expert for wave in waves for expert in wave] == [2, 9, 2, 7, 9]


@pytest.mark.parametrize("right", [True, False])
def test_the_next_layer_is_read_ahead_while_its_router_guesses_well(new_cache, either_reads, right):
    layers, cache, router = [random_layer(INT4, 32) for _ in range(3)], new_cache(), torch.randn(32, 128)
    twins = behind(cache, layers, 16.9)
    for shelf in cache.shelves:
        shelf.foresight = Foresight(router if right else -router)
    guessed = []
    for step in range(30):
        x, _, shares = batch(layers[0], 1 if step % 7 else 20)
        index = (x.float() @ router.T).topk(3).indices
        # Now and then a pass ends early, and leaves its guesses to another layer.
        for layer, twin in [*zip(layers, twins, strict=True)][: 3 if step % 5 else 1]:
            assert torch.equal(twin(x, index, shares), layer(x, index, shares))
            guessed.append(len(cache.pool._guessed))
    assert guessed[0] == 4
    assert (sum(guessed[20:]) > 30) if right else not any(guessed[20:])


def test_adapters_gradients_and_copies(new_cache):
    layer = random_layer(INT4)
    (twin,) = behind(new_cache(), [layer], 10)
    x, index, shares = batch(layer, 9)
    factors = Factors(torch.randn(12, 2, 64).requires_grad_(), torch.randn(12, 128, 2))
    found = []
    for each in (layer, twin):
        out = each(x.requires_grad_(), index, shares, [Adapter(down=factors)])
        plain = each(x, index, shares.requires_grad_())
        found.append([out, *torch.autograd.grad(out.float().square().sum(), (x, factors.a))])
        found[-1] += plain, *torch.autograd.grad(plain.float().square().sum(), (x, shares))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    torch.testing.assert_close(twin.state_dict(), layer.state_dict(), rtol=0, atol=0)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert torch.equal(compiled(x, index, shares), layer(x, index, shares))


def test_a_bad_expert_id_is_refused(new_cache):
    layer = random_layer(INT4)
    (twin,) = behind(new_cache(), [layer], 10)
    x, index, shares = batch(layer, 2)
    with pytest.raises(QmoeError, match="expert id 40 is out of range"):
        twin(x, torch.full_like(index, 40), shares)
    assert torch.equal(twin(x, index, shares), layer(x, index, shares))


def shorten(path):
    os.truncate(path, path.stat().st_size // 2)


def shorten_and_extend(path):
    size = path.stat().st_size
    shorten(path)
    os.truncate(path, size)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"\xff" * 100)


def empty(path):
    os.truncate(path, 0)


@pytest.mark.parametrize("damage", [shorten, shorten_and_extend, overwrite, empty])
@pytest.mark.parametrize(
    "schemes", [INT4, ["int4-g64", "mxfp4", "mxfp4"]], ids=["fused", "gate and up apart"]
)
def test_a_damaged_file_is_an_error_and_is_then_written_again(new_cache, cache_dir, damage, schemes):
    layer = random_layer(schemes)
    (twin,), inputs = behind(new_cache(), [layer], 10), batch(layer, 40)
    damage(cache_dir / "layer-0")
    for _ in range(2):
        with pytest.raises(QmoeError, match="layer-0 was shortened or changed while in use"):
            twin(*inputs)
    (twin,) = behind(new_cache(), [layer], 10)
    assert torch.equal(twin(*inputs), layer(*inputs))


def test_a_read_error_leaves_nothing_wrong_behind(new_cache, cache_dir, either_reads):
    layer, cache = random_layer(INT4), new_cache()
    (twin,), inputs = behind(cache, [layer], 12), batch(layer, 40)
    descriptor = cache.shelves[0].file.descriptor
    good, unreadable = os.dup(descriptor), os.open(cache_dir / "layer-0", os.O_WRONLY)
    os.dup2(unreadable, descriptor)
    with pytest.raises(QmoeError, match=r"cannot be read from .*layer-0: Bad file descriptor"):
        twin(*inputs)
    failures = []
    cache.on_failure = failures.append
    assert not twin(*inputs).any() and len(failures) == 1
    os.dup2(good, descriptor)
    assert torch.equal(twin(*inputs), layer(*inputs))
    os.close(good), os.close(unreadable)


def test_a_file_is_used_again_only_for_the_same_source(new_cache):
    first, second = random_layer(INT4), random_layer(INT4)
    (running,) = behind(new_cache(), [first], 10)
    inputs = batch(first, 40)
    assert new_cache().store("layer-0", lambda: pytest.fail("it read the checkpoint"))
    (other,) = behind(new_cache("b"), [second], 10)
    assert torch.equal(other(*inputs), second(*inputs))
    assert torch.equal(running(*inputs), first(*inputs))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")


def test_a_full_disk_leaves_no_file(new_cache, cache_dir, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files, "settle", full)
    with pytest.raises(QmoeError, match=r"No space left on device.*QMOE_CACHE_DIR"):
        store(new_cache(), "layer-0", random_layer(INT4))
    assert names_in(cache_dir) == []


@pytest.mark.filterwarnings("ignore:.*fork")
def test_what_a_killed_writer_left_is_replaced(new_cache, cache_dir):
    layer = random_layer(INT4)
    if not (child := os.fork()):
        cache_dir.mkdir(parents=True)
        with files.taking_turns(cache_dir / "layer-0"), files.drafting(cache_dir / "layer-0", True) as draft:
            draft.write(bytes(1 << 16))
            os.kill(os.getpid(), 9)
    os.waitpid(child, 0)
    assert [name.partition("partial")[0] for name in names_in(cache_dir)] == [".layer-0."]
    (twin,), inputs = behind(new_cache(), [layer], 10), batch(layer, 5)
    assert names_in(cache_dir) == ["layer-0"]
    assert torch.equal(twin(*inputs), layer(*inputs))


def test_of_two_that_start_at_once_one_writes(new_cache, monkeypatch):
    layer, both_looked, writes = random_layer(INT4), threading.Barrier(2, timeout=60), []
    taking_turns, write = files.taking_turns, DiskCache._write
    monkeypatch.setattr(files, "taking_turns", lambda path: (both_looked.wait(), taking_turns(path))[1])
    monkeypatch.setattr(DiskCache, "_write", lambda *given: (writes.append(1), write(*given))[1])
    twins = []
    threads = [threading.Thread(target=lambda: twins.extend(behind(new_cache(), [layer], 10))) for _ in "ab"]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    inputs = batch(layer, 40)
    assert len(writes) == 1
    assert [torch.equal(twin(*inputs), layer(*inputs)) for twin in twins] == [True, True]
