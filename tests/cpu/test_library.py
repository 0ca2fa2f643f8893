"""Choosing, building and calling the library."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from qmoe_kernels import SCHEMES, QmoeError, embedding, fused_moe, matmul, pack, quantize
from qmoe_kernels.cpu import compiler, host_ops, library, limits
from tests.cpu.weights import FORMATS, random_weight
from tests.kernels import oracle


def test_the_cap_picks_the_library(isa):
    assert library._library()._name == str(compiler.library_path(isa))
    assert isa in pack(torch.ones(2, 2)).kernel


def test_a_cap_above_the_cpu_is_harmless(cap_isa):
    cap_isa("avx512-bf16")
    assert library.isa() == library.supported_isas()[-1]


def test_an_unknown_cap_is_named(cap_isa):
    cap_isa("sse9")
    with pytest.raises(QmoeError, match=r"QMOE_CPU_ISA is 'sse9'.*avx2"):
        matmul(torch.ones(1, 2), torch.ones(2, 2))


def test_one_packing_serves_every_instruction_set(cap_isa):
    weight, packings = random_weight(*FORMATS[3], (40, 200)), []
    for name in library.supported_isas():
        cap_isa(name)
        packings.append(pack(weight).tensors[0])
    assert all(torch.equal(packing, packings[0]) for packing in packings)


def test_packing_adds_little_and_copies_no_floats(isa):
    values = torch.randn(256, 1024).bfloat16()
    assert pack(values).tensors[0].data_ptr() == values.data_ptr()
    for scheme in SCHEMES:
        weight = quantize(values, scheme)
        assert pack(weight).nbytes <= 1.032 * weight.nbytes, scheme


def test_a_weight_on_huge_pages(isa):
    weight, x = quantize(torch.randn(2100, 1024), "int8-g64"), torch.randn(2, 1024)
    packed = pack(weight)
    assert packed.tensors[0].data_ptr() % 2**21 == 0
    oracle.assert_near(matmul(x, packed), x.double() @ oracle.real(weight).T)


@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize("change", [torch.Tensor.half, lambda tensor: tensor[..., :-1]], ids=["cast", "cut"])
def test_changed_tensors_are_refused(isa, operand, change):
    weight = pack(random_weight(*FORMATS[4], (40, 64)))
    operands = [
        change(tensor) if place == operand else tensor for place, tensor in enumerate(weight.operands)
    ]
    with pytest.raises(QmoeError, match="changed after it was packed"):
        matmul(torch.ones(1, 64), replace(weight, operands=operands))


def test_concurrent_calls_share_nothing(isa):
    gate_up, down = (pack(random_weight(*FORMATS[4], shape)) for shape in [(4, 256, 128), (4, 128, 128)])
    batches = [(torch.randn(tokens, 128), *oracle.routing(tokens, 4, 2)) for tokens in range(1, 25)]

    def run(batch):
        return fused_moe(batch[0], gate_up, down, *batch[1:])

    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(run, batches), map(run, batches)))


def test_the_kernels_follow_torch_s_thread_count(isa, set_threads):
    def threads_of_a_new_thread():
        matmul(torch.ones(1, 2), torch.ones(2, 2))
        return library._library().omp_get_max_threads()

    set_threads(3)
    assert library._library().omp_get_max_threads() == 3
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(threads_of_a_new_thread).result() == 3


def test_a_recorded_call_repeats_on_new_values(isa):
    weight, x, calls = pack(random_weight(*FORMATS[4], (40, 64))), torch.zeros(1, 64), []
    token = library.recorder.set(calls.append)
    out = matmul(x, weight)
    library.recorder.reset(token)
    x.normal_()
    (repeat,) = calls
    repeat()
    assert torch.equal(out, matmul(x, weight))


def test_joined_calls_repeat_in_order_around_other_steps_and_stop_at_a_failure(isa):
    weight, table = pack(random_weight(*FORMATS[4], (64, 64))), pack(random_weight(*FORMATS[4], (9, 64)))
    ids, gains, steps = torch.tensor([0]), torch.rand(64), []

    def run():
        rows = embedding(ids, table)
        normed = host_ops.rms_norm(rows, gains, 0.25, None, False)
        (library.recorder.get() or id)(normed.neg_)
        return rows, normed, matmul(normed.neg_(), weight)

    token = library.recorder.set(steps.append)
    held = run()
    library.recorder.reset(token)
    joined = library.joined(steps)
    assert (len(steps), len(joined)) == (4, 3)
    ids[0] = 5
    for step in joined:
        step()
    assert torch.equal(held[-1], run()[-1])
    ids[0], held[1][:] = 9, 7
    with pytest.raises(QmoeError, match="out of range"):
        joined[0]()
    assert (held[1] == 7).all()


def test_the_bandwidth_loop_reads_every_word(isa):
    words = torch.randint(2**31 - 1, (64 * 37,), dtype=torch.int32)
    assert limits.reader(words)() == np.bitwise_xor.reduce(words.numpy())


def test_a_rebuild_follows_headers_and_spares_loaded_libraries(tmp_path):
    folder = tmp_path / "a folder"
    folder.mkdir()
    header, source = folder / "answer.h", folder / "answer.cpp"
    source.write_text('#include "answer.h"\nextern "C" [[gnu::visibility("default")]] int f() { return A; }')
    header.write_text("#define A 1")
    first = ctypes.CDLL(str(compiler.build(folder / "answer.so", [], [source])))
    header.write_text("#define A 2")
    os.link(compiler.build(folder / "answer.so", [], [source]), folder / "second.so")
    assert (first.f(), ctypes.CDLL(str(folder / "second.so")).f()) == (1, 2)


def test_a_missing_compiler_is_named(tmp_path):
    with pytest.raises(RuntimeError, match="no-such-compiler was not found"):
        compiler.build(tmp_path / "kernels.so", [], compiler="no-such-compiler")


def test_a_library_from_other_sources_is_refused(monkeypatch):
    monkeypatch.setattr(library, "_ABI", 1)
    with pytest.raises(QmoeError, match="built from other sources"):
        library.supported_isas()
