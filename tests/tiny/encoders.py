"""Plain round-to-nearest writers of each format's tensors. They share no code with qmoe.

Each takes a matrix [N, K], and returns its tensors by suffix and the float32 matrix that those stand for.
"""

import numpy as np
import torch
import torch.nn.functional as F

E4M3 = torch.float8_e4m3fn
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def pack(fields, bits, dtype=torch.int32):
    """Each row of integers as a little-endian bit stream, in words of `dtype`."""
    stream = (fields.numpy().astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8)) & 1
    stream = stream.reshape(len(fields), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % (8 * dtype.itemsize))))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little"))).view(dtype)


def _peaks(weight, block):
    return F.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0].clamp(min=1e-4)


def _spread(grid, block, shape):
    return grid.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def _e4m3(weight, scale):
    codes = (weight / scale).clamp(-448, 448).to(E4M3)
    return codes, codes.float() * scale


def _e2m1(weight, scale):
    nearest = ((weight / scale).abs()[..., None] - _E2M1).abs().argmin(-1)
    return pack(nearest + 8 * (weight < 0), 4, torch.uint8), _E2M1[nearest] * weight.sign() * scale


def fp8(weight, block=None, suffix="weight_scale", scale_shape=None, power_of_two=False):
    """One scale for each block; by default, for the whole matrix."""
    block = block or weight.shape
    scale = _peaks(weight, block) / 448
    scale = scale.log2().ceil().exp2() if power_of_two else scale
    codes, real = _e4m3(weight, _spread(scale, block, weight.shape))
    return {"weight": codes, suffix: scale if scale_shape is None else scale.reshape(scale_shape)}, real


def fp8_divisors(weight, block=None, scale_shape=None):
    """GPTQModel's FP8, whose scales divide."""
    block = block or weight.shape
    divisor = 448 / _peaks(weight, block)
    wide = _spread(divisor, block, weight.shape)
    codes = (weight * wide).clamp(-448, 448).to(E4M3)
    stored = divisor if scale_shape is None else divisor.reshape(scale_shape)
    return {"weight": codes, "weight_scale_inv": stored}, codes.float() / wide


def mx(weight, bits, codes="weight", scales="weight_scale"):
    exponent = (_peaks(weight, (1, 32)) / (448 if bits == 8 else 6)).log2().ceil()
    stored, real = (_e4m3 if bits == 8 else _e2m1)(weight, _spread(exponent.exp2(), (1, 32), weight.shape))
    return {codes: stored, scales: (exponent + 127).to(torch.uint8)}, real


def nvfp4(weight, peak=None):
    """In ModelOpt's spelling."""
    multiplier = (weight.abs().max() if peak is None else peak) / 2688
    scale = (_peaks(weight, (1, 16)) / 6 / multiplier).clamp(2**-9, 448).to(E4M3)
    codes, real = _e2m1(weight, _spread(scale, (1, 16), weight.shape) * multiplier)
    return {"weight": codes, "weight_scale": scale, "weight_scale_2": multiplier}, real


def ct_nvfp4(weight):
    parts, real = nvfp4(weight)
    return {
        "weight_packed": parts["weight"],
        "weight_scale": parts["weight_scale"],
        "weight_global_scale": 1 / parts["weight_scale_2"][None],
        "input_global_scale": torch.tensor([2688 / 16]),
    }, real


def _integers(weight, bits, group, symmetric, shuffled, dtype):
    """Codes [N, K], zero points and scales [N, groups], each input's group, and the real matrix."""
    width, top = weight.shape[1], 2**bits - 1
    groups = torch.arange(width) // (group or width)
    if shuffled:
        generator = torch.Generator().manual_seed(int(weight.abs().sum() * 1000))
        groups = groups[torch.randperm(width, generator=generator)]
    members = [weight[:, groups == number] for number in range(int(groups.max()) + 1)]
    low = torch.stack([part.amin(1) for part in members], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in members], 1).clamp(min=0)
    span = 2 * torch.maximum(high, -low) if symmetric else high - low
    scale = (span / top).clamp(min=1e-4).to(dtype)
    zero = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scale).round().clamp(0, top)
    codes = (weight / scale[:, groups] + zero[:, groups]).round().clamp(0, top)
    return codes, zero, scale, groups.int(), (codes - zero[:, groups]) * scale[:, groups]


def ct_int(weight, bits=4, group=32, symmetric=False, shuffled=False):
    codes, zero, scale, groups, real = _integers(weight, bits, group, symmetric, shuffled, torch.bfloat16)
    parts = {
        "weight_packed": pack(codes, bits),
        "weight_scale": scale,
        "weight_shape": torch.tensor(weight.shape),
    }
    if not symmetric:
        parts["weight_zero_point"] = pack(zero.T, bits).T
    return parts | ({"weight_g_idx": groups} if shuffled else {}), real


def gptq(weight, bits=4, group=64, symmetric=False, shuffled=False, version=1):
    codes, zero, scale, groups, real = _integers(weight, bits, group, symmetric, shuffled, torch.float16)
    zeros = pack(zero.T, bits)
    if version == 1 and bits == 3:
        zeros = pack((zero.T - 1) % 8, bits)
    elif version == 1:
        zeros = zeros - {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
    return {"qweight": pack(codes, bits).T, "qzeros": zeros, "scales": scale.T, "g_idx": groups}, real


def awq(weight, group=64):
    def interleaved(fields):
        return pack(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, zero, scale, _, real = _integers(weight, 4, group, False, False, torch.float16)
    return {"qweight": interleaved(codes), "qzeros": interleaved(zero), "scales": scale.T}, real


def signed(weight, bits, group, symmetric=True):
    """Codes [N, K] and zero points [N, groups] in int8, the scales [N, groups], and the real matrix."""
    codes, zero, scale, _, real = _integers(weight, bits, group, symmetric, False, torch.bfloat16)
    return *((x - 2 ** (bits - 1)).to(torch.int8) for x in (codes, zero)), scale, real


def ct_unpacked(weight, bits=8, group=0, symmetric=True):
    codes, zero, scale, real = signed(weight, bits, group, symmetric)
    return {"weight": codes, "weight_scale": scale} | ({} if symmetric else {"weight_zero_point": zero}), real


def w4afp8(weight, group=128):
    codes, _, scale, real = signed(weight, 4, group)
    return {"weight": pack(codes & 15, 4, torch.int8), "weight_scale_inv": scale}, real


def quark_int(weight, dtype, group=0, order=(0, 2, 4, 6, 1, 3, 5, 7)):
    bits, is_signed = int(dtype[-1]), dtype.startswith("int")
    codes, zero, scale, real = signed(weight, bits, group, is_signed)

    def stored(fields):
        fields = fields.int() + (0 if is_signed else 2 ** (bits - 1))
        if bits != 4:
            return fields.to(torch.int8 if is_signed else torch.uint8)
        return pack((fields & 15).unflatten(1, (-1, 8))[..., list(order)].flatten(1), 4)

    if group:
        return {"weight": stored(codes.T), "weight_scale": scale.T, "weight_zero_point": stored(zero.T)}, real
    return {
        "weight": stored(codes),
        "weight_scale": scale[:, 0],
        "weight_zero_point": stored(zero.T)[0],
    }, real


def mlx_affine(weight, bits=4, group=64):
    """Anchored at each group's greatest value, so the scales are negative."""
    grouped = weight.unflatten(1, (-1, group))
    offset = grouped.amax(2, keepdim=True).bfloat16()
    scale = ((grouped.amin(2, keepdim=True) - offset) / (2**bits - 1)).clamp(max=-1e-7).bfloat16()
    codes = ((grouped - offset) / scale).round().clamp(0, 2**bits - 1)
    parts = {
        "weight": pack(codes.flatten(1), bits, torch.uint32),
        "scales": scale[..., 0],
        "biases": offset[..., 0],
    }
    return parts, (codes * scale + offset).flatten(1)


def mlx_float(weight, mode):
    """mxfp4, mxfp8, or nvfp4 without a global scale."""
    if mode == "nvfp4":
        parts, real = nvfp4(weight, torch.tensor(2688.0))
    else:
        parts, real = mx(weight, int(mode[-1]))
    codes, scales = parts["weight"].contiguous(), parts["weight_scale"]
    return {"weight": codes.view(torch.uint32), "scales": scales.view(torch.uint8)}, real
