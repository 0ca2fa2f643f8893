"""Placement, on a made-up machine with several nodes."""

import os
import re
from pathlib import Path

import pytest

from qmoe_kernels.cpu import numa, pages


@pytest.fixture
def allowed(tmp_path, monkeypatch):
    for node, cpus in enumerate(["0-3,8-11\n", "4-7,12-14,15\n", "\n"]):
        (tmp_path / f"node{node}").mkdir()
        (tmp_path / f"node{node}/cpulist").write_text(cpus)
    cpus = set(range(16))
    monkeypatch.setattr(numa, "_NODES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, kept: cpus.intersection_update(kept))
    return cpus


@pytest.mark.parametrize(
    ("rank", "ranks", "node"), [(0, 2, 0), (1, 2, 1), (1, 4, 0), (2, 4, 1), (0, 1, None), (2, 3, None)]
)
def test_ranks_that_divide_evenly_keep_to_a_node(rank, ranks, node, allowed):
    assert numa.bind_rank(rank, ranks) == node
    assert allowed == {cpu for cpu in range(16) if node in (None, cpu // 4 % 2)}


def test_unlike_nodes_are_left_alone(allowed):
    allowed.remove(3)
    assert numa.bind_rank(0, 2) is None and len(allowed) == 15


def policy_of(memory):
    maps = re.findall(r"(?m)^([0-9a-f]+) (\w+)", Path("/proc/self/numa_maps").read_text())
    return max((int(start, 16), policy) for start, policy in maps if int(start, 16) <= memory.data_ptr())[1]


def test_weights_are_interleaved_only_for_a_process_on_several_nodes(allowed, monkeypatch):
    asked = []
    monkeypatch.setattr(numa, "_interleave", lambda address, size, nodes: asked.append((size, nodes)))
    pages.allocate(4 << 20)
    numa.bind_rank(1, 2)
    pages.allocate(6 << 20)
    assert asked == [(4 << 20, 0b11)]


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="the kernel has no NUMA")
def test_the_system_takes_the_policy(allowed):
    if "Seccomp:\t2" in Path("/proc/self/status").read_text():
        pytest.skip("a container may forbid mbind")
    assert policy_of(pages.allocate(4 << 20)) == "interleave"
