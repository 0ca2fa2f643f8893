"""Vendors' kernels on our packed bytes. Without a GPU, float64 stands in for them, behind their checks."""

import functools
import importlib
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

from qmoe_kernels import pack, quantize, quantize_activations, swizzle_scales
from qmoe_kernels.activation import CLAMPED_SWIGLU, SWIGLU, Activation
from qmoe_kernels.packed import WeightSpec
from qmoe_kernels.protocol.operands import FP8_GROUP, Coded, Experts
from qmoe_kernels.protocol.options import CallOptions, Epilogue
from qmoe_kernels.quantizers.activations import quantize_rows
from qmoe_kernels.schemes import FP8_CHANNEL, FP8_TENSOR, MXFP4, MXFP8, NVFP4, get_scheme
from qmoe_kernels.selfcheck.binary import read_binary
from qmoe_kernels.triton.launching.compiling import compile_launch, variant
from qmoe_kernels.triton.launching.launch import INTERPRETED, assuming, recording, target_of
from qmoe_kernels.triton.launching.target import TARGETS
from qmoe_kernels.triton.vendor import DENSE, MOE, layers, products, ruled
from tests.gpu import stand_ins
from tests.kernels.oracle import assert_near, real, routing

DEVICE = "cpu" if INTERPRETED else "cuda"
interpreted = pytest.mark.skipif(not INTERPRETED, reason="pretends to be another device")

INPUTS = {
    "fp8-channel": FP8_CHANNEL,
    "fp8-tensor": FP8_TENSOR,
    "fp8-block": FP8_GROUP,
    "mxfp8": MXFP8,
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
}
STATIC = {"fp8-tensor": 0.03, "nvfp4": 0.005}

DENSE_CASES = [
    ("torch matmul", "float"),
    *(("torch scaled_mm", name) for name in ("fp8-channel", "fp8-tensor", "fp8-block", "mxfp8", "nvfp4")),
    ("DeepGEMM", "fp8-block"),
]
MOE_CASES = [
    ("torch grouped_mm", "float"),
    *(("torch scaled_grouped_mm", name) for name in ("fp8-channel", "fp8-tensor", "mxfp8", "mxfp4", "nvfp4")),
    ("DeepGEMM", "fp8-block"),
]


@pytest.fixture
def deep_gemm(monkeypatch):
    """In the interpreter, every vendor's stand-in."""
    if not INTERPRETED:
        return None
    stand_in = stand_ins.DeepGemm()
    monkeypatch.setattr(torch, "_scaled_mm", stand_ins.scaled_mm)
    monkeypatch.setattr(torch, "_grouped_mm", stand_ins.grouped_mm)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", stand_ins.scaled_grouped_mm)
    monkeypatch.setattr(torch, "_scaled_grouped_mm_v2", stand_ins.block_scaled_grouped_mm)
    monkeypatch.setattr(products, "_deep_gemm", lambda: stand_in)
    monkeypatch.setattr(products, "_deep_gemm_name", lambda: "deep_gemm")
    monkeypatch.setattr(products, "_CUDA", (13, 0))
    return stand_in


def weight(name, *shape):
    """Rows, columns and matrices differ in size, so that a misplaced scale shows."""
    sizes = [torch.linspace(0.3, 1.5, size) for size in shape]
    values = torch.randn(shape) * functools.reduce(lambda a, b: a[..., None] * b, sizes) / shape[-1] ** 0.5
    static = STATIC[name] * (1 + torch.rand(shape[:-2])) if name in STATIC else None
    return replace(quantize(values.bfloat16(), name), input_scheme=INPUTS.get(name), input_scale=static)


def candidate(table, key, *weights):
    """The vendor's `run` as on a device that it suits, with the weights packed."""
    packed = [pack(part.to(DEVICE), "triton", True) for part in weights]
    targets = (TARGETS["sm90"], TARGETS["sm100"]) if INTERPRETED else [target_of(packed[0].device)]
    suited = [each for each in targets if table[key].suits(*(w.spec for w in packed), torch.bfloat16, each)]
    if not suited and not INTERPRETED:
        pytest.skip(f"{key} does not suit this device")

    def run(x, *rest):
        with assuming(suited[0]):
            if table is DENSE:
                return table[key].run(x, *packed, *rest)
            return table[key].run(x, Experts(*packed, packed[0].shape[0], *rest[2:]), *rest[:2])

    return run


def on_device(*arguments):
    return [part.to(DEVICE) if isinstance(part, torch.Tensor) else part for part in arguments]


def project(x, w, bias, expert=...):
    """One matrix in float64, on rows quantized as it declares."""
    if w.input_scheme is not None:
        x = quantize_rows(x.float(), w.input_scheme, None if w.input_scale is None else w.input_scale[expert])
    return real(x) @ real(w)[expert].T + (0 if bias is None else real(bias[expert]))


@pytest.mark.parametrize(("rows", "bias_dtype"), [(1, None), (7, torch.float32), (4, torch.bfloat16)])
@pytest.mark.parametrize(("key", "name"), DENSE_CASES)
def test_linear_layers(key, name, rows, bias_dtype, deep_gemm):
    """x is cut out of a larger tensor, by columns, and starts on no 16-byte boundary."""
    w, bias = weight(name, 192, 512), bias_dtype and torch.randn(192).to(bias_dtype)
    x = (torch.randn(513, rows + 1) * torch.linspace(0.2, 2, rows + 1)).bfloat16().to(DEVICE)[1:, 1:].T
    found = candidate(DENSE, key, w)(x, *on_device(bias))
    assert found.dtype == x.dtype and found.is_contiguous()
    assert_near(found, project(x.cpu(), w, bias), 1e-2)


def assert_layer(key, name, index, shares, activation=SWIGLU, biased=False, on_input=False, hidden=128):
    """A last bit before down's quantizer can move a code. So down is judged on the input that it got."""
    experts, projected = 4, 256 if activation.gated else 128
    gate_up, down = weight(name, experts, projected, hidden), weight(name, experts, hidden, 128)
    biases = (torch.randn(experts, projected), torch.randn(experts, hidden).bfloat16() / 4)
    first, second = biases if biased else (None, None)
    x = (torch.randn(len(index), hidden) * torch.linspace(0.5, 2, len(index))[:, None]).bfloat16()
    run = candidate(MOE, key, gate_up, down)
    with mock.patch.object(layers, "_read", wraps=layers._read) as read:
        found = run(*on_device(x, index, shares, first, second, activation, on_input))
    inner, total = read.call_args.args[0].cpu().unflatten(0, index.shape), torch.zeros(x.shape).double()
    for expert in set(index.flatten().tolist()) - {-1, experts}:
        tokens, slots = (index == expert).nonzero(as_tuple=True)
        share = shares[tokens, slots, None].float()
        rows = x[tokens] * share if on_input else x[tokens]
        assert_near(inner[tokens, slots], activation(project(rows, gate_up, first, expert)))
        results = project(inner[tokens, slots], down, second, expert)
        total.index_add_(0, tokens, results if on_input else results * share)
    assert found.dtype == x.dtype
    assert_near(found, total, 1e-2)


@pytest.mark.parametrize(("key", "name"), MOE_CASES)
def test_layers_of_experts(key, name, deep_gemm):
    """Expert 1 gets nothing, and token 0 has no expert."""
    index = torch.tensor([[-1, 4], [3, 0], [0, 2], [4, 3], [3, -1], [2, 3]])
    assert_layer(key, name, index, torch.rand(6, 2) + 0.2, hidden=256)


@pytest.mark.parametrize(("key", "name"), [MOE_CASES[0], MOE_CASES[2], MOE_CASES[5], MOE_CASES[6]])
def test_biases_and_shares_on_the_input(key, name, deep_gemm):
    index, shares = (part[:, :2] for part in routing(3, 4, 3))
    assert_layer(key, name, index.int(), shares.bfloat16(), CLAMPED_SWIGLU, True, True)


@pytest.mark.slow
@pytest.mark.parametrize(("key", "name"), [MOE_CASES[5], MOE_CASES[6]])
def test_an_expert_with_more_rows_than_a_tile(key, name, deep_gemm):
    index = torch.tensor([[1]] * 129 + [[3]])
    assert_layer(key, name, index, torch.rand(130, 1), Activation("relu2", gated=False))


@pytest.mark.parametrize("index", [[[2]], [[-1, 4]]], ids=["one pair", "no expert"])
@pytest.mark.parametrize(("key", "name"), MOE_CASES[:2])
def test_one_token(key, name, index, deep_gemm):
    assert_layer(key, name, torch.tensor(index), torch.rand(1, len(index[0])), biased=True, hidden=48)


def test_rows_wider_than_a_block(deep_gemm, monkeypatch):
    monkeypatch.setattr(layers, "_COLUMNS", 64)
    assert_layer(*MOE_CASES[1], *routing(2, 4, 1), biased=True, hidden=80)


def test_an_activation_with_no_gate(deep_gemm):
    assert_layer(*MOE_CASES[1], *routing(3, 4, 1), Activation("relu2", gated=False), biased=True)


@pytest.mark.parametrize("alignment", [1, 16, 128])
@pytest.mark.parametrize(("experts", "tokens"), [(1, 1), (5, 300), (200, 3), (130, 65)])
def test_each_pair_gets_a_row_of_its_expert(experts, tokens, alignment):
    """The second routing, which spreads the pairs evenly, needs the most padding."""
    for index in torch.randint(-1, experts + 1, (tokens, 2)), torch.arange(2 * tokens).view(-1, 2) % experts:
        rows, pairs, ends = (part.cpu() for part in layers._sort(index.to(DEVICE), experts, alignment))
        edges = [0, *ends.tolist()]
        assert edges[-1] <= len(pairs) and pairs.min() >= 0 and pairs.max() < index.numel()
        for expert in range(experts):
            mine, start = (index.flatten() == expert).nonzero()[:, 0], edges[expert]
            assert edges[expert + 1] - start == -(-len(mine) // alignment) * alignment
            assert torch.equal(rows[mine], start + torch.arange(len(mine)))
            assert torch.equal(pairs[rows[mine]], mine)


def layer_arguments(name, tokens, device):
    weights = weight(name, 4, 256, 128), weight(name, 4, 128, 128)
    tensors = torch.randn(tokens, 128).bfloat16(), *routing(tokens, 4, 2)
    return weights, [part.to(device) for part in tensors]


@pytest.mark.parametrize(("key", "name"), MOE_CASES[:3])
def test_the_host_reads_no_tensor(key, name):
    """Tensors on the meta device have no values to read."""
    weights, (x, *route) = layer_arguments(name, 5, "meta")
    packed = [pack(part, "triton", True) for part in weights]
    blanks = [replace(w, operands=[part.to("meta") for part in w.operands]) for w in packed]
    with assuming(TARGETS["sm90"]), recording():
        assert MOE[key].run(x, Experts(*blanks, blanks[0].shape[0]), *route).shape == x.shape


@pytest.mark.gpu
@pytest.mark.parametrize(("key", "name"), MOE_CASES)
def test_a_graph_follows_new_routing(key, name):
    weights, tensors = layer_arguments(name, 70, DEVICE)
    run = functools.partial(candidate(MOE, key, *weights), *tensors, None, None, SWIGLU, False)
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run()
    tensors[1].copy_(torch.randint(-1, 3, (70, 2)))
    graph.replay()
    assert torch.equal(found, run())


@interpreted
def test_no_batch_makes_deep_gemm_compile_again(deep_gemm):
    weights, _ = layer_arguments("fp8-block", 1, DEVICE)
    dense, layer = candidate(DENSE, "DeepGEMM", weights[0][0]), candidate(MOE, "DeepGEMM", *weights)
    with recording():
        for tokens in (1, 17, 300):
            dense(x := torch.randn(tokens, 128).bfloat16(), None)
            layer(x, *routing(tokens, 4, 2), None, None, SWIGLU, False)
    assert len(deep_gemm.compiled) == 3


def spec(name, shape, **changes):
    scheme, quantized = get_scheme(name), name in INPUTS
    dtype = torch.bfloat16 if scheme.is_float else torch.float32
    found = WeightSpec("triton", scheme, shape, dtype, name in ("fp8-channel", "fp8-tensor", "nvfp4"))
    return replace(found, **{"input_scheme": INPUTS.get(name), "quantize_activations": quantized} | changes)


def suiting(table, *specs, dtype=torch.bfloat16):
    """Each vendor's targets, in one string."""
    found = {
        key: " ".join(name for name, target in TARGETS.items() if each.suits(*specs, dtype, target))
        for key, each in table.items()
    }
    return {key: names for key, names in found.items() if names}


@interpreted
@pytest.mark.parametrize(
    ("name", "dense", "moe"),
    [
        ("float", {"torch matmul": " ".join(TARGETS)}, {"torch grouped_mm": "sm90 sm100"}),
        (
            "fp8-tensor",
            {"torch scaled_mm": "sm89 sm90 sm100 sm120 gfx950"},
            {"torch scaled_grouped_mm": "sm90"},
        ),
        ("fp8-block", {"torch scaled_mm": "sm90", "DeepGEMM": "sm90"}, {"DeepGEMM": "sm90"}),
        ("nvfp4", {"torch scaled_mm": "sm100 sm120"}, {"torch scaled_grouped_mm": "sm100"}),
        ("mxfp4", {}, {"torch scaled_grouped_mm": "sm100"}),
        ("int4-g64", {}, {}),
    ],
)
def test_who_suits_which_device(name, dense, moe, deep_gemm):
    stack = spec(name, (8, 512, 1024))
    assert suiting(DENSE, spec(name, (512, 1024))) == dense
    assert suiting(MOE, stack, stack) == moe


@pytest.mark.parametrize("name", ["float", *INPUTS])
def test_what_suits_no_vendor(name, deep_gemm, monkeypatch):
    """Only with quantized activations is a quantized weight in the plain layout."""
    good, paired = spec(name, (8, 512, 1024)), {"scale_dtype": torch.float16, "quantize_activations": False}
    for bad in replace(good, **paired), spec(name, (8, 512, 0)), spec("int4-g64", good.shape):
        assert not suiting(DENSE, replace(bad, shape=bad.shape[1:]))
        assert not suiting(MOE, good, bad) and not suiting(MOE, bad, good)
    for shape in (8, 516, 1024), (8, 512, 1028):
        assert not suiting(MOE, good, spec(name, shape))
        assert set(suiting(DENSE, spec(name, shape[1:]))) <= {"torch matmul"}
    assert set(suiting(MOE, *[spec(name, (1024, 512, 1024))] * 2)) <= {"DeepGEMM"}
    assert not suiting(MOE, good, good, dtype=torch.float16)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert not suiting(MOE, good, good) and not suiting(DENSE, spec(name, (512, 1024)))


@interpreted
def test_cublas_gets_only_block_scales_that_it_reads_as_they_are(deep_gemm, monkeypatch):
    assert list(suiting(DENSE, spec("fp8-block", (512, 768)))) == ["DeepGEMM"]
    monkeypatch.setattr(products, "_CUDA", (12, 8))
    assert list(suiting(DENSE, spec("fp8-block", (512, 1024)))) == ["DeepGEMM"]


def test_deep_gemm_is_found_without_an_import(tmp_path, monkeypatch):
    for module in ("vllm", "deep_gemm"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    found = []
    for package in ("other", "vllm", "vllm/third_party/deep_gemm", "deep_gemm"):
        (tmp_path / package).mkdir(parents=True)
        (tmp_path / package / "__init__.py").write_text("raise SystemExit")
        importlib.invalidate_caches()
        found.append(products._deep_gemm_name.__wrapped__())
    assert found == [None, None, "vllm.third_party.deep_gemm", "deep_gemm"]


def test_the_pass_between_products_compiles_once_for_any_batch(compiling):
    result = compiling("-c", "from tests.gpu.test_vendors import compile_unsort; compile_unsort()")
    assert result.returncode == 0, result.stderr


def compile_unsort():
    """Gate and up, and down, each with every kind of scale and a bias."""
    target, kernels = TARGETS["sm100"], {}
    product = products.Product(None, lambda a, w, *_: products.Sums(torch.empty(1).bfloat16(), a[2], w[2]))
    for tokens in (1, 16, 35):
        weights, (x, *route) = layer_arguments("nvfp4", tokens, "cpu")
        biases = torch.empty(4, 256), torch.empty(4, 128)
        with assuming(target), recording() as launches:
            packed = [pack(part, "triton", True) for part in weights]
            layers.experts(product, x, Experts(*packed, packed[0].shape[0], *biases, CLAMPED_SWIGLU), *route)
        kernels |= {variant(each, target): each for each in launches if each.kernel is layers._unsort}
    assert len(kernels) == 2
    assert not any(read_binary(compile_launch(each, target)).spilled for each in kernels.values())


def doubled(value, row, column):
    return value * 2 + column


def test_torchs_grouped_matmul_keeps_our_contract():
    x, w, offsets = (
        torch.randn(12, 32).bfloat16(),
        torch.randn(2, 16, 32).bfloat16(),
        torch.tensor([1, 4, 10]),
    )
    options = CallOptions(epilogue_key=Epilogue(doubled).key)
    found = ruled.grouped_matmul(x.to(DEVICE), w.to(DEVICE), offsets.to(DEVICE), options)
    products = real(x) @ real(w).mT * 2 + torch.arange(16)
    assert_near(
        found, torch.nn.functional.pad(torch.cat([products[0, 1:4], products[1, 4:10]]), (0, 0, 1, 2))
    )


@interpreted
def test_cublas_gets_nvfp4_operands_that_torch_accepts(monkeypatch):
    """Torch checks the arguments on its meta device, and float64 stands in for the product."""
    x, w, bias, checked = (
        torch.randn(8, 64),
        quantize(torch.randn(16, 64), "nvfp4"),
        torch.randn(16),
        torch._scaled_mm,
    )
    a, b = quantize_activations(x, "nvfp4"), Coded(w.codes, swizzle_scales(w.scale), w.row_scale)
    left, right = (real(part._replace(row_scale=None).as_tensor(w.scheme, 64)) for part in (a, b))

    def scaled_mm(*operands, out_dtype):
        assert checked(*(part.to("meta") for part in operands), out_dtype=out_dtype).shape == (8, 16)
        return (left @ right.T).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    found = ruled.nvfp4_matmul(a, b, bias, CallOptions(epilogue_key=Epilogue(doubled).key))
    assert_near(found, (real(a.as_tensor(w.scheme, 64)) @ real(w).T + bias) * 2 + torch.arange(16))
