import psutil
import pytest
import torch

from qmoe_plugin.vllm.host.memory import default_kv_cache_bytes, lazy_zeros, release

GIB = 1 << 30


@pytest.mark.parametrize(
    ("sequence", "free", "fixed", "least", "most"),
    [
        (1 << 20, 20 * GIB, False, 128 << 20, 140 << 20),  # a tiny model gets what 128 sequences can use
        (GIB // 4, 500 * GIB, False, 4 * GIB, 4 * GIB),  # a large machine is not filled
        (6 * GIB, 500 * GIB, False, 6 * GIB, 8 * GIB),  # but holds the longest sequence
        (6 * GIB, 2 * GIB, False, GIB, GIB),  # a busy one keeps half of what is free
        (6 * GIB, 8 * GIB, True, 6 * GIB, 7.5 * GIB),  # unless the user's length needs more
        (6 * GIB, 2 * GIB, True, 0, 2 * GIB),
    ],
)
def test_default_kv_cache(sequence, free, fixed, least, most):
    assert least <= default_kv_cache_bytes(sequence, 128, free, fixed) <= most


def test_pages_are_taken_on_use_and_given_back():
    def resident():
        return psutil.Process().memory_info().rss >> 20

    before, buffer = resident(), lazy_zeros(128 << 20, torch.device("cpu"))
    assert resident() - before < 16
    buffer.fill_(1)
    assert resident() - before > 112
    release(buffer)
    assert resident() - before < 16


def test_release_leaves_neighbours_alone():
    buffer = bytearray(b"\1" * 50_000)
    release(torch.frombuffer(buffer, dtype=torch.uint8, offset=5000, count=40_000))
    assert buffer[:5000] == buffer[45_000:] == b"\1" * 5000
    assert buffer.count(0) > 30_000
