"""Each dialect's variants, against matrices that independent encoders wrote."""

import json
import random
from functools import partial

import pytest
import torch

from qmoe_kernels import QmoeError
from qmoe_kernels.shards import layout_of, take_columns, take_rows
from qmoe_plugin.checkpoint import checkpoint_from_tensors, open_checkpoint
from tests.checkpoint.folders import assert_same, open_matrix, open_tensors, under, uneven, write_folder
from tests.tiny import encoders
from tests.tiny.dialects import CT_FP8_CHANNEL, CT_FP8_TOKEN, CT_NVFP4, ct_group, ct_integers, ct_settings

FP8 = {"quant_method": "fp8"}
BLOCKS = FP8 | {"weight_block_size": [128, 128]}
DIVISORS = FP8 | {"format": "float8_e4m3fn", "weight_scale_semantics": "inverse"}
MLX = {"bits": 4, "group_size": 64}
fp8_blocks = partial(encoders.fp8, block=(128, 128), suffix="weight_scale_inv")


def changed(encoder, **changes):
    """An encoder with some tensors replaced: `suffix=function of the parts`, or None to drop one."""

    def encode(weight):
        parts, real = encoder(weight)
        parts |= {suffix: change and change(parts) for suffix, change in changes.items()}
        return {suffix: part for suffix, part in parts.items() if part is not None}, real

    return encode


def by_row(weight, **options):
    return encoders.fp8(weight, (1, weight.shape[1]), **options)


def exponents(dtype):
    def codes(parts):
        return (parts["weight_scale_inv"].log2() + 127).to(torch.uint8).view(dtype)

    return changed(partial(fp8_blocks, power_of_two=True), weight_scale_inv=codes)


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def gptq(bits, group, symmetric, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": symmetric} | more


def ct_float(bits, **more):
    return {"num_bits": bits, "type": "float"} | more


def ct(weights, inputs=None):
    return ct_settings("mixed-precision", ct_group(weights, inputs))


def quark(dtype, qscheme, inputs=None, pack_method="reorder", **more):
    weight = {"dtype": dtype, "qscheme": qscheme, "symmetric": not dtype.startswith("u")} | more
    layer = {"weight": weight, "input_tensors": inputs}
    return {"quant_method": "quark", "global_quant_config": layer, "export": {"pack_method": pack_method}}


def auto_round(packing, bits, group, symmetric, **more):
    return gptq(bits, group, symmetric, quant_method="auto-round", packing_format=packing, **more)


MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}

# name: (settings, encoder, the weights' scheme, the activations' scheme)
VARIANTS = {
    "fp8 tensor": (FP8, partial(encoders.fp8, scale_shape=()), "fp8-tensor", "fp8-channel"),
    "w4afp8": ({"quant_method": "w4afp8"}, encoders.w4afp8, "int4-g128-sym", "fp8-tensor"),
    "w4afp8 labelled fp8": (BLOCKS, encoders.w4afp8, "int4-g128-sym", "fp8-tensor"),
    "w4afp8 attention": ({"quant_method": "w4afp8"}, fp8_blocks, "fp8-block", "fp8-block-1x128"),
    "ct w8a8": (
        ct(ct_integers(8, None, True) | {"strategy": "channel"}, {"num_bits": 8, "dynamic": True}),
        encoders.ct_unpacked,
        "int8-channel-sym",
        None,
    ),
    "ct a byte for each code": (
        ct(ct_integers(3, 32, False)),
        partial(encoders.ct_unpacked, bits=3, group=32, symmetric=False),
        "int3-g32-zp",
        None,
    ),
    "quark int4": (
        quark("int4", "per_group", group_size=32),
        partial(encoders.quark_int, dtype="int4", group=32),
        "int4-g32-sym",
        None,
    ),
    "quark uint4 in order": (
        quark("uint4", "per_group", group_size=64, pack_method="order"),
        partial(encoders.quark_int, dtype="uint4", group=64, order=range(8)),
        "int4-g64-zp",
        None,
    ),
    "quark uint4 by channel": (
        quark("uint4", "per_channel"),
        partial(encoders.quark_int, dtype="uint4"),
        "int4-channel-zp",
        None,
    ),
    "quark int8 in groups": (
        quark("int8", "per_group", group_size=128),
        partial(encoders.quark_int, dtype="int8", group=128),
        "int8-g128-sym",
        None,
    ),
    "quark fp8 block": (
        quark(
            "fp8_e4m3",
            "per_block",
            {"dtype": "fp8_e4m3", "qscheme": "per_group", "group_size": 128, "is_dynamic": True},
            block_size=[128, 128],
        ),
        partial(encoders.fp8, block=(128, 128)),
        "fp8-block",
        "fp8-block-1x128",
    ),
    "quark mxfp8": (
        quark("fp8_e4m3", "per_group", group_size=32, scale_format="e8m0"),
        partial(encoders.mx, bits=8),
        "mxfp8",
        None,
    ),
    "auto-round 6 bits": (
        auto_round("auto_round", 6, 64, False),
        partial(encoders.gptq, bits=6, version=2),
        "int6-g64-zp",
        None,
    ),
    "auto-round awq": (auto_round("auto_round:auto_awq", 4, 64, False), encoders.awq, "int4-g64-zp", None),
    "auto-round entry under another name": (
        auto_round(
            "auto_round:auto_gptq", 4, 128, True, extra_config={"other": {"bits": 8, "group_size": 64}}
        ),
        partial(encoders.gptq, bits=8, symmetric=True),
        "int8-g64-sym",
        None,
    ),
    "fp8 static": (
        FP8 | {"activation_scheme": "static"},
        changed(
            partial(encoders.fp8, suffix="weight_scale_inv"), activation_scale=lambda _: torch.tensor(0.5)
        ),
        "fp8-tensor",
        "fp8-tensor",
    ),
    "fp8 block": (BLOCKS, fp8_blocks, "fp8-block", "fp8-block-1x128"),
    "fp8 oblong block": (
        FP8 | {"weight_block_size": [64, 256]},
        partial(fp8_blocks, block=(64, 256), suffix="scale"),
        "fp8-block-64x256",
        "fp8-block-1x256",
    ),
    "fp8 tensor divisor": (DIVISORS, partial(encoders.fp8_divisors, scale_shape=()), "fp8-tensor", None),
    "fp8 row divisors": (
        FP8 | {"weight_scale_method": "row"},
        partial(encoders.fp8_divisors, block=(1, 640), scale_shape=(-1,)),
        "fp8-channel",
        None,
    ),
    "fp8 block divisors": (
        DIVISORS | BLOCKS,
        partial(encoders.fp8_divisors, block=(128, 128)),
        "fp8-block",
        None,
    ),
    "fp8 dynamic block of the same grid": (
        DIVISORS | BLOCKS | {"dynamic": {"+:pr.*": {"weight_block_size": [144, 144]}}},
        partial(encoders.fp8_divisors, block=(144, 144)),
        "fp8-block-144x144",
        None,
    ),
    "fp8 ue8m0 bytes": (BLOCKS, exponents(torch.uint8), "fp8-block", "fp8-block-1x128"),
    "fp8 ue8m0 floats": (BLOCKS, exponents(torch.float8_e8m0fnu), "fp8-block", "fp8-block-1x128"),
    "fp8 with mxfp4": (
        BLOCKS,
        changed(partial(encoders.mx, bits=4, scales="scale"), weight=lambda x: x["weight"].view(torch.int8)),
        "mxfp4",
        None,
    ),
    "mxfp8": (
        {"quant_method": "mxfp8"},
        partial(encoders.mx, bits=8, scales="weight_scale_inv"),
        "mxfp8",
        "mxfp8",
    ),
    "mxfp8 with nvfp4": ({"quant_method": "mxfp8"}, encoders.nvfp4, "nvfp4", "nvfp4"),
    "ct tensor": (
        ct(ct_float(8, strategy="tensor")),
        partial(encoders.fp8, scale_shape=(1,)),
        "fp8-tensor",
        None,
    ),
    "ct channel": (ct(CT_FP8_CHANNEL, CT_FP8_TOKEN), by_row, "fp8-channel", "fp8-channel"),
    "ct block": (
        ct(ct_float(8, block_structure=[128, 128]), ct_float(8, group_size=128, dynamic=True)),
        partial(fp8_blocks, suffix="weight_scale"),
        "fp8-block",
        "fp8-block-1x128",
    ),
    "ct mxfp8": (ct(ct_float(8, **MX), ct_float(8, **MX)), partial(encoders.mx, bits=8), "mxfp8", "mxfp8"),
    "ct mxfp4": (ct(ct_float(4, **MX)), partial(encoders.mx, bits=4, codes="weight_packed"), "mxfp4", None),
    "ct nvfp4": (ct(CT_NVFP4, CT_NVFP4), encoders.ct_nvfp4, "nvfp4", "nvfp4"),
    "ct int channel": (
        ct(ct_integers(8, None, True), {"num_bits": 8, "type": "int", "dynamic": True}),
        partial(encoders.ct_int, bits=8, group=None, symmetric=True),
        "int8-channel-sym",
        None,
    ),
    **{
        f"ct int{bits}": (
            ct(ct_integers(bits, 32, False)),
            partial(encoders.ct_int, bits=bits),
            f"int{bits}-g32-zp",
            None,
        )
        for bits in (2, 3, 4, 6, 8)
    },
    "ct act-order": (
        ct(ct_integers(4, 32, False)),
        partial(encoders.ct_int, shuffled=True),
        "int4-g32-zp",
        None,
    ),
    "ct unset order": (
        ct(ct_integers(4, 32, False)),
        changed(encoders.ct_int, weight_g_idx=lambda x: torch.full((int(x["weight_shape"][1]),), -1).int()),
        "int4-g32-zp",
        None,
    ),
    "modelopt tensor": (modelopt("FP8"), partial(encoders.fp8, scale_shape=()), "fp8-tensor", "fp8-tensor"),
    "modelopt channel": (
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        partial(by_row, scale_shape=(-1,)),
        "fp8-channel",
        "fp8-channel",
    ),
    "modelopt 4D block": (
        modelopt("fp8_pb_wo"),
        partial(fp8_blocks, suffix="weight_scale", scale_shape=(3, 1, 5, 1)),
        "fp8-block",
        None,
    ),
    "modelopt 2D block": (
        modelopt("FP8_PB_WO"),
        partial(fp8_blocks, suffix="weight_scale"),
        "fp8-block",
        None,
    ),
    "modelopt other block of the same grid": (
        modelopt("FP8_PB_WO") | {"group_size": 144},
        partial(fp8_blocks, block=(144, 144), suffix="weight_scale"),
        "fp8-block-144x144",
        None,
    ),
    "modelopt nvfp4": (modelopt("NVFP4"), encoders.nvfp4, "nvfp4", "nvfp4"),
    "modelopt w4a16": (modelopt("W4A16_NVFP4"), encoders.nvfp4, "nvfp4", None),
    "modelopt mxfp8": (modelopt("MXFP8"), partial(encoders.mx, bits=8), "mxfp8", "mxfp8"),
    **{
        f"mlx int{bits}": (
            {"bits": bits, "group_size": group},
            partial(encoders.mlx_affine, bits=bits, group=group),
            f"int{bits}-g{group}",
            None,
        )
        for bits, group in ((2, 128), (3, 32), (4, 64), (5, 64), (6, 128), (8, 32))
    },
    **{
        f"mlx {mode}": (MLX | {"mode": mode}, partial(encoders.mlx_float, mode=mode), mode, None)
        for mode in ("mxfp4", "mxfp8", "nvfp4")
    },
    **{
        f"gptq int{bits}": (
            gptq(bits, 128, False),
            partial(encoders.gptq, bits=bits, group=128),
            f"int{bits}-g128-zp",
            None,
        )
        for bits in (2, 3, 4, 8)
    },
    "gptq v2": (
        gptq(4, 64, False, checkpoint_format="gptq_v2"),
        partial(encoders.gptq, version=2),
        "int4-g64-zp",
        None,
    ),
    "gptq symmetric": (gptq(4, 64, True), partial(encoders.gptq, symmetric=True), "int4-g64-sym", None),
    "gptq symmetric v2 labelled v1": (
        gptq(4, 64, True),
        partial(encoders.gptq, symmetric=True, version=2),
        "int4-g64-sym",
        None,
    ),
    "gptq channel": (gptq(4, None, False), partial(encoders.gptq, group=None), "int4-channel-zp", None),
    "gptq partial group": (gptq(4, 256, False), partial(encoders.gptq, group=256), "int4-g256-zp", None),
    "gptq undeclared act-order": (
        gptq(3, 64, False),
        partial(encoders.gptq, bits=3, shuffled=True),
        "int3-g64-zp",
        None,
    ),
    "gptq dynamic": (
        gptq(
            4, 128, False, dynamic={"-:other": {}, "+:pr.*": {"bits": 8, "group_size": 64}, ".*": {"bits": 2}}
        ),
        partial(encoders.gptq, bits=8),
        "int8-g64-zp",
        None,
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
        encoders.awq,
        "int4-g64-zp",
        None,
    ),
    "awq dynamic": (
        {"quant_method": "awq", "bits": 4, "group_size": 128, "dynamic": {"proj": {"group_size": 64}}},
        encoders.awq,
        "int4-g64-zp",
        None,
    ),
    "float": (None, lambda weight: ({"weight": weight.half()}, weight.half().float()), "float", None),
}


@pytest.fixture(scope="module")
def encoded():
    """352 x 640: the grid of 128-blocks is oblong and its last row is partial. Some zero points are 0."""
    torch.manual_seed(0)
    weight = uneven(352, 640)
    weight[::7] = weight[::7].abs()
    return {name: variant[1](weight) for name, variant in VARIANTS.items()}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_matrix_and_its_parts_have_the_encoded_values(name, encoded, tmp_path):
    (settings, _, scheme, inputs), (parts, real) = VARIANTS[name], encoded[name]
    stored = open_matrix(tmp_path, parts, settings)
    whole = stored.read()
    assert (stored.shape, stored.scheme.name, whole.scheme.name) == ((352, 640), scheme, scheme)
    assert (whole.input_scheme and whole.input_scheme.name) == inputs
    assert stored.act_order == ("act-order" in name)
    assert_same(whole.dequantize(), real)

    in_memory = checkpoint_from_tensors({"quantization_config": settings}, under("proj", parts)).weights[
        "proj"
    ]
    choose = random.Random(0)
    cuts = [(range(176, 352), range(320, 640)), (range(352, 352), range(640)), (range(3), range(72, 72))]
    cuts += [tuple(range(*sorted(choose.sample(range(n + 1), 2))) for n in (352, 640)) for _ in range(4)]
    for number, (rows, columns) in enumerate(cuts):
        part = (in_memory if number % 3 == 0 and number else stored).read(rows, columns)
        assert_same(part.dequantize(), real[rows.start : rows.stop, columns.start : columns.stop])
        if rows and columns:
            assert layout_of(part) == layout_of(take_columns(take_rows(whole, rows), columns))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_removed_or_misshapen_tensor_is_named(name, encoded):
    config, (parts, _) = {"quantization_config": VARIANTS[name][0]}, encoded[name]
    optional = ("g_idx", "weight_g_idx", "input_global_scale", "activation_scale")
    for suffix in parts if name != "float" else ():
        # A lone `scale` could be any module's parameter, so only the model can tell that its weight is gone.
        if suffix not in optional and parts.keys() - {suffix} != {"scale"}:
            rest = {key: part for key, part in parts.items() if key != suffix}
            with pytest.raises(QmoeError, match=r"proj\.(\w+) is missing") as caught:
                checkpoint_from_tensors(config, under("proj", rest))
            # The fp8 dialect knows its scale by several names.
            assert f"proj.{suffix}" in str(caught.value) or "proj.weight_scale" in str(caught.value)
        if suffix == "weight":
            continue
        doubled = torch.cat([torch.atleast_1d(parts[suffix])] * 2)
        with pytest.raises(QmoeError, match=r"proj\.\w+: expected"):
            checkpoint_from_tensors(config, under("proj", parts | {suffix: doubled}))


@pytest.mark.parametrize(
    ("name", "suffix", "value"),
    [
        ("float", "weight", float("nan")),
        ("fp8 block", "weight", 0x7F),
        ("mlx mxfp8", "weight", 0xFF),
        ("fp8 block", "weight_scale_inv", float("inf")),
        ("fp8 block divisors", "weight_scale_inv", 0.0),
        ("fp8 row divisors", "weight_scale_inv", 0.0),
        ("fp8 ue8m0 bytes", "weight_scale_inv", 0xFF),
        ("fp8 static", "activation_scale", float("nan")),
        ("ct channel", "weight_scale", float("nan")),
        ("ct mxfp4", "weight_scale", 0xFF),
        ("ct nvfp4", "weight_scale", 0x7F),
        ("ct nvfp4", "weight_global_scale", 0.0),
        ("ct nvfp4", "input_global_scale", float("nan")),
        ("mlx int4", "biases", float("-inf")),
        ("gptq int4", "scales", float("nan")),
        ("gptq int4", "g_idx", 99),
        ("gptq symmetric", "qzeros", 0x88),
    ],
)
def test_an_impossible_value_is_named(name, suffix, value, encoded, tmp_path):
    parts = encoded[name][0]
    damaged = parts[suffix].clone(memory_format=torch.contiguous_format)
    damaged.view(-1).view(torch.uint8 if isinstance(value, int) else damaged.dtype)[-1] = value
    with pytest.raises(QmoeError, match=rf"proj\.{suffix} "):
        open_matrix(tmp_path, parts | {suffix: damaged}, VARIANTS[name][0]).read()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "is bitsandbytes, .* run it with transformers"),
        ({"load_in_4bit": True}, "is bitsandbytes"),
        ({"quant_method": "exl3", "bits": 4.0}, "is EXL3, .* run it with ExLlamaV3"),
        ({"quant_method": "hqq"}, "'hqq' is not supported"),
        (quark("fp6_e2m3", "per_group", group_size=32), "fp6_e2m3"),
        (quark("int4", "per_channel", ch_axis=1), "axis 1"),
        (quark("int8", "per_tensor") | {"export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
        (quark("int8", "per_tensor") | {"algo_config": [{"name": "rotation", "r4": True}]}, "rotations"),
        (auto_round("auto_round", 4, 32, True, data_type="mx_int"), "'mx_int' is not supported"),
        (auto_round("auto_round", 4, 32, True, rotation_config={"block_size": 32}), "rotations"),
        ({"fmt": "e4m3"}, "no `quant_method`"),
        (modelopt("NVFP4_AWQ"), "pre_quant_scale"),
        (modelopt("INT8"), "INT8 is not supported"),
        (modelopt("NVFP4") | {"weight_scale_encoding": "ue5m3"}, "weight_scale_encoding"),
        (ct(CT_NVFP4) | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotations"),
        (ct(CT_NVFP4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (ct_settings("marlin-24"), "marlin-24"),
        (ct(ct_integers(7, 32, True)), "7-bit"),
        (ct_settings("dense", ct_group(CT_NVFP4, targets=["re:("])), "not a regular expression"),
        (gptq(4, 128, True, format="gptq_p"), "planar GPTQ"),
        (gptq(6, 128, True), "planar GPTQ"),
        (gptq(4, 128, True, dynamic={".*": {"bits": 5}}), "planar GPTQ"),
        (gptq(4, 128, True, checkpoint_format="marlin"), "marlin"),
        (gptq(4, 128, True, rotation="hadamard"), "rotations"),
        (gptq("four", 128, True), "`bits`.*'four'"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemv"}, "gemv"),
        ({"bits": 1, "group_size": 64}, "1-bit MLX"),
        (MLX | {"lm_head": {"bits": 1, "group_size": 64}}, "1-bit MLX"),
        (MLX | {"mode": "ternary"}, "ternary"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
        (FP8 | {"weight_block_size": [128, 2**40]}, "weight_block_size"),
        (FP8 | {"weight_scale_semantics": "direct"}, "weight_scale_semantics"),
        (FP8 | {"scale_fmt": "ue5m3"}, "scale_fmt"),
        (FP8 | {"fmt": "e4m3fnuz"}, "`fmt` 'e4m3fnuz'"),
        (FP8 | {"expert_dtype": "int4"}, "`expert_dtype` 'int4'"),
        (DIVISORS | {"format": "float8_e5m2"}, "`format` 'float8_e5m2'"),
        (DIVISORS | {"rotation": "hadamard"}, "`rotation` declares"),
        (ct(CT_NVFP4) | {"rotation_config": {"block_size": 32}}, "`rotation_config` declares"),
        (gptq(4, 128, True, spinquant_config={"r1": True}), "`spinquant_config` declares"),
        (gptq(4, 128, True, adapter={"name": "lora", "path": "eora"}), "`adapter` declares"),
        (gptq(4, 128, False, format="gptq_v2", checkpoint_format="gptq"), "`checkpoint_format`.*`format`"),
        (gptq(4, 128, False, version="gemm"), "format 'gemm'"),
        (gptq(4, -7, True), "`group_size`.*-7"),
        ({"quant_method": "awq", "group_size": 128, "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "group_size": 128, "checkpoint_format": "marlin"}, "marlin"),
        (
            modelopt("MIXED_PRECISION") | {"quantized_layers": {"a": {"weight_scale_encoding": "ue5m3"}}},
            "weight_scale_encoding",
        ),
    ],
)
def test_unsupported_settings_are_refused_by_name(settings, cause):
    with pytest.raises(QmoeError, match=cause):
        checkpoint_from_tensors({"quantization_config": settings}, {})


@pytest.mark.parametrize(
    ("name", "settings", "extra", "cause"),
    [
        ("modelopt nvfp4", modelopt("NVFP4"), "pre_quant_scale", "proj.pre_quant_scale.*not supported"),
        ("ct nvfp4", ct(CT_NVFP4), "weight_zero_point", "proj.weight_zero_point is unexpected"),
        ("ct int4", ct(ct_integers(4, 32, True)), None, "proj.weight_zero_point is unexpected"),
        ("ct int4", ct(ct_integers(8, 32, False)), None, "proj.weight_packed: expected"),
        ("fp8 block", FP8, None, "no `weight_block_size`"),
        ("fp8 block", None, None, "no `quantization_config`.*proj.weight"),
        ("fp8 block", BLOCKS, "weight_scale", "both present"),
        ("float", BLOCKS, "weight_scale_inv", "proj.weight: expected float8"),
        ("mlx int8", MLX | {"proj": {"bits": 4, "group_size": 32}}, None, "proj.scales: expected"),
    ],
)
def test_tensors_that_disagree_with_the_config_are_refused(name, settings, extra, cause, encoded, tmp_path):
    with pytest.raises(QmoeError, match=cause):
        open_matrix(tmp_path, encoded[name][0] | ({extra: torch.ones(1)} if extra else {}), settings)


@pytest.mark.parametrize(
    ("name", "settings", "suffix"),
    [
        ("ct act-order", ct(ct_integers(4, 32, False) | {"actorder": "group"}), "weight_g_idx"),
        ("gptq undeclared act-order", gptq(3, 64, False, desc_act=True), "g_idx"),
    ],
)
def test_declared_act_order_needs_its_groups(name, settings, suffix, encoded, tmp_path):
    parts = {key: part for key, part in encoded[name][0].items() if key != suffix}
    with pytest.raises(QmoeError, match=f"proj.{suffix} is missing"):
        open_matrix(tmp_path, parts, settings)


def spoiled(settings, value):
    """The settings with each field in turn, at any depth, replaced by the value."""
    for key, old in settings.items():
        yield settings | {key: value}
        if isinstance(old, dict):
            yield from (settings | {key: changed} for changed in spoiled(old, value))


@pytest.mark.parametrize("value", [None, -3, 0, 2**70, 0.5, "a\nb", ["re:a{9" + "9" * 30 + "}"], {"a\nb": 1}])
def test_a_bad_setting_is_harmless_or_gets_an_error_of_one_line(value, encoded):
    for name, (settings, *_) in VARIANTS.items():
        for bad in spoiled(settings or {}, value):
            try:
                checkpoint_from_tensors({"quantization_config": bad}, under("proj", encoded[name][0]))
            except QmoeError as error:
                assert "\n" not in str(error) and len(str(error)) < 400, bad


def test_nvfp4_is_the_same_from_a_divisor_and_from_a_multiplier(encoded, tmp_path):
    divided = open_matrix(tmp_path / "ct", encoded["ct nvfp4"][0], ct(CT_NVFP4, CT_NVFP4)).read()
    parts = encoded["modelopt nvfp4"][0] | {"input_scale": torch.tensor(16 / 2688)}
    multiplied = open_matrix(tmp_path / "modelopt", parts, modelopt("NVFP4")).read()
    assert_same(divided.dequantize(), multiplied.dequantize())
    assert_same(divided.input_scale, multiplied.input_scale)


@pytest.mark.parametrize("divisor", [0.0, float("inf"), None])
def test_an_input_scale_that_was_never_calibrated_asks_for_a_dynamic_one(divisor, encoded, tmp_path):
    parts = {key: part for key, part in encoded["ct nvfp4"][0].items() if key != "input_global_scale"}
    parts |= {} if divisor is None else {"input_global_scale": torch.tensor([divisor])}
    assert open_matrix(tmp_path, parts, ct(CT_NVFP4, CT_NVFP4)).read().input_scale == 0


@pytest.mark.parametrize("prefix", ["model.", "model.language_model.", "language_model.model."])
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("fp8 block", "ignored_layers"),
        ("fp8 block", "modules_to_not_convert"),
        ("ct nvfp4", "ignore"),
        ("modelopt nvfp4", "ignore"),
        ("awq", "modules_to_not_convert"),
    ],
)
def test_the_tensors_decide_whatever_the_ignore_list_says(name, key, prefix, encoded):
    ignored = ["mlp.gate", "re:.*gate.*", "model.layers.0.self_attn.qkv_proj", "model.layers.0.mlp*"]
    layer, (parts, real) = f"{prefix}layers.0", encoded[name]
    tensors = under(f"{layer}.mlp.gate_up_proj", parts) | under(f"{layer}.self_attn.q_proj", parts)
    tensors |= {f"{layer}.{module}.weight": torch.ones(4, 8) for module in ("mlp.gate", "mlp.down_proj")}
    weights = checkpoint_from_tensors(
        {"quantization_config": VARIANTS[name][0] | {key: ignored}}, tensors
    ).weights
    assert weights[f"{layer}.mlp.gate"].scheme.is_float and weights[f"{layer}.mlp.down_proj"].scheme.is_float
    for module in ("mlp.gate_up_proj", "self_attn.q_proj"):
        assert_same(weights[f"{layer}.{module}"].read().dequantize(), real)


def test_compressed_tensors_prefers_names_to_regexes_to_classes(encoded, tmp_path):
    static = ct_float(8, strategy="tensor")
    settings = ct_settings(
        "mixed-precision",
        ct_group(CT_FP8_CHANNEL),
        ct_group(CT_FP8_CHANNEL, CT_FP8_TOKEN, ["re:.*_proj"]),
        ct_group(CT_FP8_CHANNEL, static, ["v_proj"]),
        ct_group(ct_integers(4, 32, False), None, ["model.language_model.o_proj"]),
    )
    tensors = {
        k: v
        for name in ("head", "q_proj", "v_proj")
        for k, v in under(name, encoded["ct channel"][0]).items()
    }
    weights = open_tensors(tmp_path, tensors | under("o_proj", encoded["ct int4"][0]), settings).weights
    assert {name: (str(w.scheme), str(w.input_scheme)) for name, w in weights.items()} == {
        "head": ("fp8-channel", "None"),
        "q_proj": ("fp8-channel", "fp8-channel"),
        "v_proj": ("fp8-channel", "fp8-tensor"),
        "o_proj": ("int4-g32-zp", "None"),
    }


def test_lost_zero_points_do_not_make_a_module_symmetric(encoded, tmp_path):
    groups = ct_group(ct_integers(4, 32, True)), ct_group(ct_integers(4, 32, False), targets=["re:proj"])
    parts = {key: part for key, part in encoded["ct int4"][0].items() if key != "weight_zero_point"}
    settings = ct_settings("pack-quantized", *groups)
    assert open_matrix(tmp_path, parts, settings, name="other").scheme.name == "int4-g32-sym"
    with pytest.raises(QmoeError, match=r"proj\.weight_zero_point is missing"):
        open_matrix(tmp_path, parts, settings)


def test_modelopt_layers_each_have_their_own_algorithm(encoded, tmp_path):
    layers = {"model.mlp": {"quant_algo": "W4A16_NVFP4"}, "model.mlp.a": {"quant_algo": "NVFP4"}}
    parts = encoded["modelopt nvfp4"][0]
    tensors = under("model.language_model.mlp.a", parts) | under("model.language_model.mlp.b", parts)
    weights = open_tensors(
        tmp_path, tensors, modelopt("MIXED_PRECISION") | {"quantized_layers": layers}
    ).weights
    assert [str(weights[f"model.language_model.mlp.{name}"].input_scheme) for name in "ab"] == [
        "nvfp4",
        "None",
    ]


def test_kv_scales_and_biases_are_passed_on(encoded, tmp_path):
    extras = {
        "attn.k_proj.k_scale": torch.tensor(0.5),
        "attn.v_scale": torch.tensor([2.0]),
        "attn.k_proj.bias": torch.randn(352),
    }
    checkpoint = open_tensors(
        tmp_path, under("attn.k_proj", encoded["modelopt tensor"][0]) | extras, modelopt("FP8")
    )
    torch.testing.assert_close(
        {name: x.read() for name, x in checkpoint.tensors.items()}, extras, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("name", "config", "file", "side"),
    [
        ("fp8 block", {"text_config": {"quantization_config": BLOCKS}}, None, None),
        ("ct nvfp4", {"compression_config": ct(CT_NVFP4)}, None, None),
        ("mlx int4", {"quantization": MLX}, None, None),
        ("modelopt nvfp4", {}, "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("gptq int4", {}, "quantize_config.json", {"bits": 4, "group_size": 128, "sym": False}),
        ("awq", {}, "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        (
            "gptq v2",
            {"quantization_config": gptq(4, 64, False)},
            "quantize_config.json",
            {"format": "gptq_v2"},
        ),
    ],
)
def test_settings_are_found_wherever_producers_put_them(name, config, file, side, encoded, tmp_path):
    parts, real = encoded[name]
    write_folder(tmp_path, under("proj", parts), **config)
    if file:
        (tmp_path / file).write_text(json.dumps(side))
    checkpoint = open_checkpoint(tmp_path)
    assert_same(checkpoint.weights["proj"].read().dequantize(), real)
    assert checkpoint.float_config in ({}, {"text_config": {}})
    assert checkpoint_from_tensors(checkpoint.config, under("proj", parts)).digest == checkpoint.digest
