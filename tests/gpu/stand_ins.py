"""Vendors' products in float64, behind the argument checks of the real ones.

Torch's meta kernels do the checks that they have. Those of torch's CUDA code, of cuBLAS and of DeepGEMM are
restated. Rows that the real product leaves unwritten are NaN.
"""

import torch
import torch.nn.functional as F

_SCALED_MM, _GROUPED_MM, _SCALED_GROUPED_MM = torch._scaled_mm, torch._grouped_mm, torch._scaled_grouped_mm
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def _check(function, *tensors, **options):
    assert all(part.data_ptr() % 16 == 0 for part in tensors)
    blanks = (
        torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device="meta") for part in tensors
    )
    assert function(*blanks, **options).dtype == torch.bfloat16


def _values(codes):
    if codes.dtype != torch.float4_e2m1fn_x2:
        return codes.double()
    pairs = codes.view(torch.uint8).long()
    return torch.cat([_E2M1, -_E2M1])[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)]


def _by_tiles(codes, scales):
    """One matrix times the first of `scales`, which lie as cuBLAS's manual gives them."""
    assert scales.is_contiguous()
    values, block = _values(codes), 16 if scales.dtype == torch.float8_e4m3fn else 32
    row, column = torch.arange(len(values))[:, None], torch.arange(values.shape[1]) // block
    tile = row // 128 * -(-values.shape[1] // (4 * block)) + column // 4
    return values * scales.flatten().double()[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4]


def _by_blocks(codes, scales, height):
    row, column = torch.arange(len(codes))[:, None], torch.arange(codes.shape[1])
    return codes.double() * scales.double()[row // height, column // 128]


def _groups(a, b, ends, product):
    """`product(rows, group)` for each group of a's rows."""
    assert ends.dtype == torch.int32 and ends.is_contiguous() and len(ends) == len(b) < 1024
    out, edges = torch.full((len(a), b.shape[2]), torch.nan, dtype=torch.bfloat16), [0, *ends.tolist()]
    assert edges == sorted(edges) and edges[-1] <= len(a)
    for group, rows in enumerate(map(slice, edges, edges[1:])):
        out[rows] = product(rows, group)
    return out


def scaled_mm(a, b, first, second, out_dtype):
    _check(_SCALED_MM, a, b, first, second, out_dtype=out_dtype)
    if first.dtype != torch.float32:
        assert first.dtype == (
            torch.float8_e8m0fnu if a.dtype == torch.float8_e4m3fn else torch.float8_e4m3fn
        )
        return (_by_tiles(a, first) @ _by_tiles(b.T, second).T).to(out_dtype)
    if (first.shape, second.shape) == ((len(a), 1), (1, b.shape[1])):
        return ((a.double() * first) @ (b.double() * second)).to(out_dtype)
    assert len(a) % 4 == 0 and first.stride() == (1, len(a))
    assert second.stride() == (1, len(second)) and len(second) % 4 == 0
    return (_by_blocks(a, first, 1) @ _by_blocks(b.T, second.T, 128).T).to(out_dtype)


def grouped_mm(a, b, ends):
    _check(_GROUPED_MM, a, b, ends)
    return _groups(a, b, ends, lambda rows, group: a[rows].double() @ b[group].double())


def scaled_grouped_mm(a, b, first, second, ends, out_dtype):
    assert out_dtype == torch.bfloat16
    _check(_SCALED_GROUPED_MM, a, b, first, second, ends)
    assert a.shape[1] % 16 == b.shape[2] % 16 == 0
    left, right = a.double() * first[:, None], b.double() * second[:, None]
    return _groups(a, b, ends, lambda rows, group: left[rows] @ right[group])


def block_scaled_grouped_mm(a, b, first, recipe, swizzle, second, recipe_b, swizzle_b, ends, bias, dtype, *_):
    """Each group's scales start on a tile of their own."""
    nvfp4 = first[0].dtype == torch.float8_e4m3fn
    kinds = (
        [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise] if nvfp4 else [F.ScalingType.BlockWise1x32]
    )
    assert recipe == recipe_b == [kind.value for kind in kinds] and len(first) == len(second) == len(kinds)
    assert swizzle == swizzle_b == [F.SwizzleType.SWIZZLE_32_4_4.value]
    assert bias is None and dtype == torch.bfloat16 and first[0].dtype == second[0].dtype
    assert a.is_contiguous() and b.mT.is_contiguous() and a.shape[1] % 16 == b.shape[2] % 16 == 0
    columns = -(-_values(a[:1]).shape[1] // (64 if nvfp4 else 128)) * 4
    assert first[0].ndim == 2 and len(first[0]) >= len(a)
    assert second[0].shape == (len(b), columns * -(-b.shape[2] // 128) * 128)
    outer = first[1] * second[1] if nvfp4 else torch.ones(len(b))
    assert outer.dtype == torch.float32 and outer.shape == (len(b),)
    tiles = (ends.diff(prepend=ends.new_zeros(1)) + 127) // 128

    def product(rows, group):
        scales = first[0].flatten()[int(tiles[:group].sum()) * 128 * columns :]
        return _by_tiles(a[rows], scales) @ _by_tiles(b[group].T, second[0][group]).T * outer[group]

    return _groups(a, b, ends, product)


class DeepGemm:
    """On sm90. `compiled` holds all that decides which kernels it has had to compile."""

    def __init__(self):
        self.compiled = set()

    def get_mk_alignment_for_contiguous_layout(self):
        return 128

    def m_grouped_fp8_gemm_nt_contiguous(
        self, left, right, out, ends, *, disable_ue8m0_cast, use_psum_layout, expected_m_for_psum_layout
    ):
        (a, first), (b, second) = left, right
        (rows, width), (groups, channels, _) = a.shape, b.shape
        assert disable_ue8m0_cast and use_psum_layout
        assert a.dtype == b.dtype == torch.float8_e4m3fn and first.dtype == second.dtype == torch.float32
        assert out.dtype == torch.bfloat16 and out.shape == (rows, channels) and out.stride(1) == 1
        assert a.stride(1) == 1 and b.stride() == (channels * width, width, 1)
        assert all(part.data_ptr() % 16 == 0 for part in (a, b, first, out))
        assert a.stride(0) % 16 == out.stride(0) % 8 == 0
        down, across = -(-channels // 128), -(-width // 128)
        assert second.shape == (groups, down, across) and second.stride() == (down * across, across, 1)
        # It would take other strides, by compiling a kernel that transposes.
        assert first.shape == (rows, across) and first.stride() == (1, rows + -rows % 4)
        assert not (ends[:-1] % 128).any()
        self.compiled.add((b.shape, expected_m_for_psum_layout or rows))
        values = _by_blocks(a, first, 1)
        out[:] = _groups(a, b.mT, ends, lambda rows, z: values[rows] @ _by_blocks(b[z], second[z], 128).T)
