"""A kernel that is broken on purpose must fail the self-check, which the sound one passes."""

import inspect

import pytest
import torch

from qmoe_kernels import QmoeError, pack, quantize, selfcheck
from qmoe_kernels.triton.launching.launch import INTERPRETED
from qmoe_kernels.triton.layouts import paired, plain
from qmoe_kernels.triton.loop import gates, kernel, schedulers
from qmoe_kernels.triton.passes import sums

pytestmark = pytest.mark.skipif(
    not INTERPRETED, reason="replaces code that only the interpreter runs as Python"
)

MUTATIONS = {
    "nibble mask": ("int4-g32", paired.decode_uint, "0xF0 * BOTH", "0x70 * BOTH"),
    "nibble unit": ("int4-g32", paired.decode_uint, "W.unit / 16", "W.unit / 8"),
    "high field": ("int5-g32", paired.decode_uint, "high << W.low_bits", "high << W.low_bits - 1"),
    "e2m1 sign": ("mxfp4", paired.decode_e2m1, "words << 29", "words << 28"),
    "e2m1 gather": ("nvfp4", paired.decode_e2m1, "0x1084", "0x1080"),
    "e4m3 sign": ("mxfp8", paired._e4m3_floats, "0x8000", "0"),
    "zero point": ("int3-g32-zp", paired.read, "(-1.0 / W.gain)", "(1.0 / W.gain)"),
    "thread order": ("int2-g32", paired._by_column, "permute(0, 2, 1)", "permute(0, 1, 2)"),
    "column mask": ("int4-g32", plain.load_codes, "< a.width", "< a.width - 8"),
    "store mask": ("int4-g32", kernel._store, "columns < out.width", "columns < out.width - 8"),
    "gate rows": ("int4-g32", kernel._channels, "place // 8 % 2 * width", "place % 2 * width"),
    "gate and up": ("int4-g32", gates.activate, "gate, up = ", "up, gate = "),
    "token of a pair": ("int4-g32", schedulers.scanned, "pairs // route.top_k", "pairs % route.top_k"),
    "router weights": ("int4-g32", sums.load_floats, "source.kind == 23, single", "source.kind == 23, 1.0"),
}


def check(scheme):
    shapes = (3, 48, 120), (3, 120, 24)
    gate_up, down = (pack(quantize(torch.randn(shape).bfloat16() / 8, scheme), "triton") for shape in shapes)
    selfcheck.MoeTrial([gate_up], down, 2, torch.bfloat16, repeats=1).verify(5)


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_is_caught(name, monkeypatch):
    scheme, function, right, wrong = MUTATIONS[name]
    check(scheme)
    source, scope = inspect.getsource(function), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), function.__globals__, scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)
    with pytest.raises(QmoeError, match="disagrees with the reference"):
        check(scheme)
