"""Epilogues, output dtypes, labels and tracing, on every matmul."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qmoe_kernels as ops
from qmoe_kernels import Epilogue, quantize, swizzle_scales
from qmoe_kernels.packed import as_packed
from qmoe_kernels.protocol.operands import FP8_GROUP
from tests.kernels.oracle import assert_near, moe, real, routing


def stamp(value, row, column):
    return value * 0.5 + row * 3 - column


STAMP = Epilogue(stamp)


def dense(device, width=64):
    x, w = (
        torch.randn(2, 3, width).bfloat16().to(device),
        quantize(torch.randn(40, width), "mxfp8").to(device),
    )
    bias = torch.randn(40, device=device)
    return lambda **settings: ops.matmul(x, w, bias, **settings), real(x) @ real(w).T + real(bias)


def split(device):
    return dense(device, 1024)


def grouped(device):
    x, w = torch.randn(5, 64, device=device), quantize(torch.randn(2, 40, 64), "nvfp4").to(device)
    offsets = torch.tensor([0, 2, 5], device=device)
    expected = torch.cat([real(x[:2]) @ real(w[0]).T, real(x[2:]) @ real(w[1]).T])
    return lambda **settings: ops.grouped_matmul(x, w, offsets, **settings), expected


def gathered(device):
    x, w = torch.randn(2, 3, 64, device=device), quantize(torch.randn(2, 40, 64), "int4-g32").to(device)
    right = torch.tensor([1, 0], device=device)
    return lambda **settings: ops.gather_matmul(x, w, None, right, **settings), real(x) @ real(w).flip(0).mT


def masked(device):
    x, w = torch.randn(2, 3, 64, device=device), quantize(torch.randn(2, 40, 64), "int4-g32").to(device)
    counts = torch.tensor([3, 3], device=device)
    return lambda **settings: ops.masked_matmul(x, w, counts, **settings), real(x) @ real(w).mT


def batched(device):
    codes = torch.randint(-2, 3, (2, 43, 64)).float()  # Exact even where FP8 sums keep few bits.
    a, b = quantize(codes[:, :3], FP8_GROUP).to(device), quantize(codes[:, 3:], "fp8-block").to(device)
    return lambda **settings: ops.batched_matmul(a, b, **settings), real(a) @ real(b).mT


def block_scaled(device):
    a, b = (quantize(torch.randn(rows, 64), "mxfp4").to(device) for rows in (3, 40))
    arguments = (a.codes, b.codes, swizzle_scales(a.scale), swizzle_scales(b.scale), "mxfp4")
    return lambda **settings: ops.block_scaled_matmul(*arguments, **settings), real(a) @ real(b).T


MATMULS = [dense, split, grouped, gathered, masked, batched, block_scaled]


@pytest.mark.parametrize("epilogue", [STAMP, stamp], ids=["fused", "pass"])
@pytest.mark.parametrize("case", MATMULS)
def test_an_epilogue_sees_unrounded_values_rows_and_columns(device, case, epilogue):
    call, plain = case(device)
    rows = torch.arange(plain.shape[:-1].numel()).view(*plain.shape[:-1], 1)
    found = call(epilogue=epilogue, out_dtype=torch.float32, dependent_launch=False)
    assert_near(found, stamp(plain, rows, torch.arange(40)))


@pytest.mark.parametrize("epilogue", [STAMP, stamp], ids=["fused", "pass"])
def test_rows_without_an_expert_stay_zero(device, epilogue):
    x, w = torch.ones(6, 32, device=device), torch.ones(2, 8, 32, device=device)
    offsets, ids = torch.tensor([1, 2, 3, 4, 5], device=device), torch.tensor([0, -1, 2, 1], device=device)
    found = ops.grouped_matmul(x, w, offsets, ids, epilogue=epilogue)
    assert found[:, 0].tolist() == [0, 19, 0, 0, 28, 0]


def test_gradients_pass_through_an_epilogue():
    x, w = torch.randn(3, 32, requires_grad=True), quantize(torch.randn(8, 32), "int8-g32")
    ops.matmul(x, w, epilogue=STAMP).sum().backward()
    assert_near(x.grad, real(w).sum(0).expand(3, -1) * 0.5)


def test_labels_reach_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for case in MATMULS:
            case("cpu")[0](label=f"my {case.__name__}")
    assert {f"my {case.__name__}" for case in MATMULS} <= {event.name for event in profile.events()}


def test_a_mistyped_setting_is_refused():
    with pytest.raises(TypeError, match="'epilog'"):
        dense("cpu")[0](epilog=STAMP)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "qmoe":
            self.seen[func] = args
        return func(*args, **kwargs or {})


def test_fakes_match_kernels(device):
    x = torch.randn(3, 64, device=device)
    with Calls() as calls:
        for case in (dense, grouped, gathered, batched):
            case(device)[0](out_dtype=torch.float16)
        ops.quantize_activations(x, "nvfp4")
        ops.dequantize(ops.quantize_affine(x, "int3-g32"))
    assert len(calls.seen) == 7
    for op, args in calls.seen.items():
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


def traced(function):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("case", MATMULS)
def test_every_matmul_traces(case):
    call, _ = case("cpu")
    assert torch.equal(traced(lambda: call(epilogue=STAMP, label="traced"))(), call(epilogue=STAMP))


def test_unpacked_weights_trace_and_are_not_baked_in(device):
    layer = traced(lambda x, w, *experts: ops.fused_moe(ops.matmul(x, w), *experts))
    for hidden in (32, 32, 64):
        x, w = torch.randn(3, 32), torch.randn(hidden, 32) / 6
        gate_up, down = (
            quantize(torch.randn(2, 32, hidden) / 6, "int4-g32-zp"),
            quantize(torch.randn(2, hidden, 16), "nvfp4"),
        )
        experts = (gate_up, down, *routing(3, 2, 2))
        assert_near(
            layer(*(part.to(device) for part in (x, w, *experts))), moe(real(x) @ real(w).T, *experts)
        )


def test_a_packed_copy_follows_its_weight(device):
    w, x = quantize(torch.randn(8, 32), "mxfp8").to(device), torch.randn(1, 32, device=device)
    first = weakref.ref(as_packed(w).operands[0])
    assert as_packed(w).operands[0] is first()
    w.scale.add_(1)
    assert_near(ops.matmul(x, w), real(x) @ real(w).T)
    second = weakref.ref(as_packed(w).operands[0])
    del w
    gc.collect()
    assert first() is second() is None


def test_an_epilogue_without_source_of_its_own_is_refused():
    with pytest.raises(ops.QmoeError, match="write it with `def`"):
        Epilogue(lambda value, row, column: value)
