"""`masked_matmul` on every back end, against float64."""

import math
from dataclasses import replace

import pytest
import torch

from qmoe_kernels import (
    SCHEMES,
    SWIGLU,
    Epilogue,
    QmoeError,
    QuantizedTensor,
    fused_moe,
    masked_matmul,
    pack,
    quantize,
)
from qmoe_kernels.backends import use_backend
from qmoe_kernels.protocol.backend import get_backend
from qmoe_kernels.protocol.operands import FP8_GROUP, Masked
from qmoe_kernels.protocol.options import DEFAULTS
from qmoe_kernels.quantizers.activations import quantize_rows
from qmoe_kernels.selfcheck import MaskedMoeTrial, check
from qmoe_kernels.triton.launching.launch import assuming, recording
from qmoe_kernels.triton.launching.target import TARGETS
from tests.kernels.oracle import assert_near, moe, real, routing, swiglu
from tests.kernels.test_tracing import Calls

QUICK = ("int4-g64", "fp8-block", "nvfp4", "float")
ONE_PROCESSOR = replace(TARGETS["sm90"], processors=1)


def padded(counts, rows, width, dtype=torch.bfloat16):
    """x with NaN past the counts, the counts, and which rows exist."""
    live = torch.tensor([[row < count for row in range(rows)] for count in counts])
    x = torch.randn(len(counts), rows, width).masked_fill(~live[..., None], math.nan)
    return x.to(dtype), torch.tensor(counts), live


def weight(scheme, *shape):
    return quantize((torch.randn(shape) / shape[-1] ** 0.5).bfloat16(), scheme)


@pytest.mark.parametrize(
    "scheme", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SCHEMES if name not in QUICK)]
)
def test_padding_is_ignored_and_gives_zeros(target, scheme):
    (x, counts, live), w, bias = padded([0, 19, 3], 19, 72), weight(scheme, 3, 40, 72), torch.randn(3, 40)
    found = target(masked_matmul, x, w, counts, bias, expected_rows=4)
    assert_near(found[live], (real(x) @ real(w).mT + real(bias)[:, None])[live])
    assert not found[~live].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_tall_gated_tile_leaves_the_padding_of_a_strided_out(target, dtype):
    (x, counts, live), w = padded([0, 9], 70, 32, dtype), weight("mxfp4", 2, 48, 32)
    whole = torch.full((2, 70, 30), 5.0, dtype=dtype, device=target.device)
    target(masked_matmul, x, w, counts.int(), activation=SWIGLU, out=whole[..., :24])
    assert_near(whole.cpu()[live][:, :24], swiglu((real(x) @ real(w).mT)[live].T).T)
    assert (whole.cpu()[~live] == 5).all() and (whole[..., 24:] == 5).all()


def _rows(value, row, column):
    return value * 0 + row


@pytest.mark.parametrize("epilogue", [Epilogue(_rows), _rows], ids=["fused", "pass"])
def test_an_epilogue_numbers_rows_with_the_padding(target, epilogue):
    x, counts, _ = padded([1, 2], 3, 16)
    found = target(masked_matmul, x, weight("float", 2, 1, 16), counts, epilogue=epilogue)
    assert found.flatten().tolist() == [0, 0, 0, 3, 4, 0]


def test_act_order_differs_by_expert(target):
    (x, counts, live), plain = padded([2, 1], 3, 64), weight("int4-g32-zp", 2, 16, 64)
    w = replace(plain, columns=torch.stack([torch.randperm(64) for _ in range(2)]).int())
    assert_near(target(masked_matmul, x, w, counts)[live], (real(x) @ real(w).mT)[live])


@pytest.mark.parametrize("target", ["reference", "triton"], indirect=True)
@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel", "mxfp4"])
def test_quantized_activations(target, scheme):
    """Each expert has its own input scale where the scheme takes one."""
    target.quantize_activations, inputs = True, FP8_GROUP if scheme == "fp8-block" else SCHEMES[scheme]
    (x, counts, live), w = padded([0, 5, 1], 7, 160), replace(weight(scheme, 3, 32, 160), input_scheme=inputs)
    if scheme == "fp8-channel":
        w = replace(w, input_scale=torch.tensor([1.0, 2**-4, 2**-9]))
        scale = w.input_scale[:, None, None]
        rounded = (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale
    else:
        rounded = quantize_rows(x.float().nan_to_num().flatten(0, 1), inputs, None).dequantize().view(x.shape)
    found = target(masked_matmul, x, w, counts, out_dtype=torch.float32)
    assert_near(found[live], (real(rounded) @ real(w).mT)[live], 2e-3)


def test_blocks_take_many_tiles_among_many_experts(target):
    counts = [0] * 260
    counts[1], counts[254], counts[255], counts[259] = 33, 40, 17, 20
    (x, counts, live), w = padded(counts, 40, 16), weight("float", 260, 8, 16)
    with assuming(ONE_PROCESSOR if target.interpreted else None):
        found = target(masked_matmul, x, w, counts, expected_rows=1)
    assert_near(found[live], (real(x) @ real(w).mT)[live])


@pytest.mark.parametrize("shape", [(0, 3, 8, 16), (2, 0, 8, 16), (2, 3, 0, 16), (2, 3, 8, 0)])
def test_empty_shapes(target, shape):
    experts, rows, height, width = shape
    x, counts, bias = (
        torch.ones(experts, rows, width),
        torch.full((experts,), rows),
        torch.randn(experts, height),
    )
    found = target(
        masked_matmul, x, QuantizedTensor.from_float(torch.zeros(experts, height, width)), counts, bias
    )
    assert torch.equal(found, bias[:, None].expand(-1, rows, -1))


def test_no_rows_at_all(target):
    x, counts, _ = padded([0, 0], 3, 16)
    assert not target(masked_matmul, x, weight("int4-g32", 2, 8, 16), counts).any()


@pytest.mark.parametrize("count", [-1, 4, 2**32])
def test_a_count_out_of_range_is_an_error(target, count):
    if target.device == "cuda":
        pytest.skip("a device-side assertion ends the process")
    with pytest.raises(QmoeError, match=r"count.* is out of range"):
        target(masked_matmul, torch.ones(2, 3, 16), weight("float", 2, 8, 16), torch.tensor([1, count]))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x": torch.ones(2, 16)}, "x of shape"),
        ({"counts": torch.ones(3).int()}, "counts of shape"),
        ({"counts": torch.ones(2)}, "counts of dtype"),
        ({"out": torch.ones(2, 3, 8)}, "out of shape"),
        ({"out": torch.ones(2, 3, 7), "epilogue": _rows}, "must be an Epilogue"),
        ({"activation": SWIGLU}, "as many rows of up"),
        ({"x": torch.ones(2, 3, 16, requires_grad=True)}, "no gradient"),
    ],
)
def test_bad_arguments(changes, cause):
    with pytest.raises(QmoeError, match=cause):
        masked_matmul(
            **dict(x=torch.ones(2, 3, 16), w=torch.ones(2, 7, 16), counts=torch.ones(2).int()) | changes
        )


def test_opcheck(target):
    with Calls() as calls:
        target(masked_matmul, torch.randn(1, 2, 16), weight("float", 1, 8, 16), torch.tensor([1]))
    ((op, args),) = calls.seen.items()
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_the_host_never_reads_the_counts_and_the_grid_is_bounded():
    """On the meta device, reading any value is an error."""

    w = pack(weight("int4-g64", 4, 256, 128).to("meta"), "triton")
    x, out = (torch.empty(4, 16384, width, dtype=torch.bfloat16, device="meta") for width in (128, 256))
    counts = torch.empty(4, dtype=torch.int32, device="meta")
    with assuming(TARGETS["sm90"]), recording() as launches:
        get_backend("triton").masked_matmul(out, Masked(x, counts, 8), w, None, None, DEFAULTS)
    assert [launch.grid[0] for launch in launches] == [1, 8 * 132]


def test_the_check_after_loading_reaches_every_variant():
    with assuming(TARGETS["sm90"]), use_backend("triton"):
        weights = [pack(weight("int4-g64", 2, 128, 64))], pack(weight("int4-g64", 2, 64, 64))
        trial = MaskedMoeTrial(*weights, 1, torch.bfloat16)

        def plans(counts):
            with recording() as launches:
                for rows in counts:
                    trial.batch(rows)()
            return {launch.arguments[-1] for launch in launches}

        assert plans(trial.token_counts()) == plans([*range(1, 100, 3), 200, 10**6])


@pytest.mark.parametrize("target", ["cpu", "triton"], indirect=True)
def test_the_check_passes_and_finds_a_fault(target, monkeypatch):
    weights = [target.pack(weight("mxfp4", 2, 32, 32))], target.pack(weight("mxfp4", 2, 32, 16))
    check([MaskedMoeTrial(*weights, 1, torch.bfloat16, repeats=1)])
    backend = type(get_backend(target.backend))
    right = get_backend(target.backend).masked_matmul

    def drops_a_row(out, batches, *rest):
        right(out.zero_(), batches._replace(counts=batches.counts - 1), *rest)

    monkeypatch.setattr(backend, "masked_matmul", staticmethod(drops_a_row))
    with pytest.raises(QmoeError, match=r"masked_matmul .* disagrees"):
        MaskedMoeTrial(*weights, 1, torch.bfloat16).verify(1)


@pytest.mark.parametrize("staged", [False, True])
def test_fused_moe_ignores_nan_in_rows_that_go_to_no_expert(target, staged):
    """Padded all-to-all leaves them, and their router weights, uninitialized."""
    gate, up, down = weight("int4-g32", 2, 16, 32), weight("mxfp4", 2, 16, 32), weight("int4-g32", 2, 32, 16)
    parts = [gate, up] if staged else [weight("int4-g32", 2, 32, 32)]
    x, (index, shares) = torch.randn(5, 32).bfloat16(), routing(5, 2, 2)
    for row in (0, 3):
        x[row], index[row], shares[row] = math.nan, -1, math.nan
    found = target(fused_moe, x, parts, down, index, shares)
    assert_near(found, moe(x, torch.cat([*map(real, parts)], 1), down, index, shares))
