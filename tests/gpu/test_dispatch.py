"""Which launches the ops make, read from a recording."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import triton

from qmoe_kernels import fused_moe, matmul, pack, selfcheck
from qmoe_kernels.selfcheck.audit import blank_weight, launches
from qmoe_kernels.selfcheck.samples import SAMPLES
from qmoe_kernels.triton.launching.compiling import variant
from qmoe_kernels.triton.launching.launch import _compile_and_run, assuming
from qmoe_kernels.triton.launching.target import TARGETS
from qmoe_kernels.triton.tuning import search

NAMED = {sample.name: sample for sample in SAMPLES}
COUNTS = sorted(
    {*range(1, 40), *(2**power + step for power in range(5, 12) for step in (-1, 0, 1, 2**power // 2))}
)
CPU = torch.device("cpu")


def variants(call, target):
    return {variant(each, target) for each in launches(call, target)}


def inputs(tokens, width, top_k=2):
    """Dtypes, strides and alignment change along with the count."""
    x = torch.empty(tokens, width + tokens % 2, dtype=torch.bfloat16)[:, tokens % 2 :]
    index = torch.zeros(tokens + 1, top_k, dtype=(torch.int32, torch.int64)[tokens % 3 == 0])[1:]
    return x, index, torch.zeros(tokens, top_k, dtype=(torch.float32, torch.bfloat16)[tokens % 5 == 0])


@pytest.fixture(autouse=True)
def only_warming(monkeypatch):
    """Recorded launches give no results to compare."""
    monkeypatch.setattr(selfcheck.Trial, "verify", lambda trial, tokens: trial.batch(tokens)())
    monkeypatch.setattr(search, "INTERPRETED", False)
    monkeypatch.setattr(search, "compile_ahead", lambda launches, seconds: None)
    monkeypatch.setattr(selfcheck, "_checked", set())


@pytest.mark.parametrize(
    ("target", "name", "staged"),
    [
        ("sm90", "int4-g64 x bfloat16", False),
        ("sm90", "fp8-block x fp8-block-1x128", False),
        ("sm89", "fp8-channel x fp8-channel", True),
        ("sm120", "nvfp4 x nvfp4", False),
        ("gfx942", "mxfp4 x bfloat16", True),
    ],
)
def test_no_token_count_needs_a_kernel_that_was_not_warmed(target, name, staged):
    target, sample = replace(TARGETS[target], processors=6), NAMED[name]
    shapes = [(128, 1024), (8, 128, 64), *([(8, 64, 128)] * 2 if staged else [(8, 128, 128)])]
    with assuming(target):
        linear, down, *gate_up = (pack(sample.weight(shape, CPU), "triton", True) for shape in shapes)
    warmed = variants(lambda: selfcheck.check_matmul(linear, torch.bfloat16), target)
    warmed |= variants(lambda: selfcheck.check_moe(gate_up, down, 2, torch.bfloat16), target)

    def serve():
        for tokens in COUNTS:
            x, *routing = inputs(tokens, 128)
            matmul(inputs(tokens, 1024)[0], linear)
            fused_moe(x, gate_up, down, *routing)

    reached = variants(serve, target)
    assert len(reached) > 8
    assert reached <= warmed


def layer_launches(sample, experts, top_k, hidden, intermediate, tokens):
    shapes = (experts, 2 * intermediate, hidden), (experts, hidden, intermediate)
    x, *routing = inputs(tokens, hidden, top_k)
    return launches(
        lambda: fused_moe(x, *(blank_weight(sample, shape) for shape in shapes), *routing), TARGETS["sm90"]
    )


@pytest.mark.parametrize(
    "name", ["int4-g64 x bfloat16", "fp8-block x fp8-block-1x128", "fp8-channel x fp8-channel"]
)
@pytest.mark.parametrize(
    "shape", [(128, 8, 2048, 768), (512, 10, 2048, 512), (32, 4, 2880, 2880), (32, 8, 1024, 512)]
)
def test_decode_takes_three_launches(name, shape):
    """Quantized activations take one more before each projection."""
    expected = 3 if NAMED[name].inputs is None else 5
    assert {len(layer_launches(NAMED[name], *shape, tokens)) for tokens in (1, 16, 64)} == {expected}


@pytest.mark.parametrize("name", ["int4-g64 x bfloat16", "fp8-block x fp8-block-1x128"])
def test_batch_invariance_runs_the_same_kernels_for_every_batch(name, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    found = (layer_launches(NAMED[name], 128, 8, 2048, 768, tokens) for tokens in (1, 16, 300, 4096))
    assert len({tuple(variant(each, TARGETS["sm90"]) for each in run) for run in found}) == 1


@pytest.mark.parametrize(
    ("target", "allowed"), [("sm90", True), ("sm90", False), ("sm89", None), ("gfx942", None)]
)
def test_dependent_launch_is_a_setting_where_the_device_has_it(target, allowed):
    def call():
        weight = blank_weight(SAMPLES[0], (128, 1024))
        matmul(inputs(2, 1024)[0], weight, dependent_launch=allowed is not False)

    assert [each.options.get("launch_pdl") for each in launches(call, TARGETS[target])] == [allowed] * 2


def test_a_kernel_that_does_not_fit_runs_with_fewer_stages():
    def start(num_stages, **_):
        tried.append(num_stages)
        if num_stages > 2:
            raise triton.OutOfResources(2, 1, "shared memory")

    tried = []
    _compile_and_run(start, [], {"num_stages": 4})
    assert tried == [4, 3, 2]


LAYERS = {
    "qwen3-30b": (128, 8, 2048, 768),
    "deepseek-v3": (256, 8, 7168, 2048),
    "gpt-oss": (32, 4, 2880, 2880),
}
LINEARS = {
    "qwen3-30b": [(5120, 2048), (4096, 2048), (512, 2048), (2048, 4096), (128, 2048), (151936, 2048)],
    "deepseek-v3": [
        (1536, 7168),
        (576, 7168),
        (24576, 1536),
        (32768, 512),
        (7168, 16384),
        (7168, 2048),
        (256, 7168),
    ],
    "gpt-oss": [(5120, 2880), (512, 2880), (2880, 4096), (201088, 2880)],
}
FORMATS = ["int4-g64 x bfloat16", "mxfp4 x bfloat16", "fp8-block x fp8-block-1x128"]
EDGES = sorted({1, 4096, *(2**power + step for power in range(1, 12) for step in (0, 1))})
H100 = TARGETS["sm90"]


def products(recorded):
    return [(each.grid, each.arguments[-1]) for each in recorded if each.kernel.__name__ == "product"]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("model", LINEARS)
def test_a_linear_layer_keeps_half_of_an_h100_busy(model, name):
    """The smallest piece of work is one step of 128 inputs, for 64 channels and 16 tokens."""
    for rows, width in LINEARS[model]:
        weight = blank_weight(NAMED[name], (rows, width))
        for tokens in EDGES:
            x = torch.empty(tokens, width, dtype=torch.bfloat16)
            ((grid, _),) = products(launches(partial(matmul, x, weight), H100))
            assert grid[0] * grid[1] >= min(66, rows // 64 * (width // 128) * -(-tokens // 16)), (
                rows,
                tokens,
            )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("model", LAYERS)
def test_experts_keep_half_of_an_h100_busy(model, name):
    """Only blocks with rows count, when the tokens reach half as many experts as they could."""
    experts, top_k, hidden, intermediate = LAYERS[model]
    for tokens in EDGES:
        found = products(layer_launches(NAMED[name], *LAYERS[model], tokens))
        for (grid, plan), width in zip(found, (intermediate, hidden), strict=True):
            busy = top_k * -(-max(tokens // 2, 1) // plan.rows) * -(-width // plan.columns)
            touched = min(experts, tokens * top_k) // 2 * -(-width // plan.columns)
            assert min(grid[0], max(busy, touched)) >= 66, tokens


def test_a_rank_expects_its_share_of_the_pairs():
    weights = [blank_weight(SAMPLES[0], shape) for shape in ((16, 1536, 2048), (16, 2048, 768))]
    x, *routing = inputs(128, 2048, 8)

    def heights(**options):
        return {
            plan.rows
            for _, plan in products(launches(partial(fused_moe, x, *weights, *routing, **options), H100))
        }

    assert (heights(), heights(layer_experts=128)) == ({64}, {16})


def test_fp8_prefill_is_persistent_and_quantizes_in_its_epilogue():
    recorded = layer_launches(NAMED[FORMATS[2]], *LAYERS["qwen3-30b"], 4096)
    names = [each.kernel.__name__ for each in recorded]
    assert names == ["_sort", "_list_slots", "_quantize", "product", "product", "_add_up"]
    assert [(grid, plan.persistent, plan.channels) for grid, plan in products(recorded)] == [
        ((132, 1), True, 256)
    ] * 2
