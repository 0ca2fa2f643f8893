"""Values that no trained model has. They come from a damaged file, or one that its config mislabels."""

import math
import re

import torch
from torch import Tensor

from qmoe_kernels import QmoeError, QuantizedTensor
from qmoe_kernels.codes import E2M1_MAX, E4M3_MAX, decode_scales
from qmoe_kernels.schemes import Element, ScaleCode
from qmoe_plugin.checkpoint.roles import Role, role_of

MAX_WEIGHT = 2**20
MAX_USUAL_WEIGHT = 1024
"""The size that a quarter of a matrix's weights may not pass. The residual stream can be large."""
MAX_USUAL_INWARD_WEIGHT = 32
"""The same for a projection that reads from a norm. FP8 codes that have lost their scale pass it."""

_INWARD = re.compile(r"(^|\.)((q|k|v|qkv|gate|up|gate_up)_proj|w1|w3|input_linear)(\.weight)?$")
_SAMPLED_ROWS = 32


def finite(values: Tensor, name: str) -> Tensor:
    _peak(values, name)
    return values


def without_nan_codes(codes: Tensor, name: str) -> Tensor:
    if codes.numel() and (codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F):
        raise QmoeError(f"{name} holds 0x7F or 0xFF, which is NaN in E4M3; the checkpoint is damaged")
    return codes


def plausible(weight: QuantizedTensor, name: str) -> QuantizedTensor:
    """A module's matrix or a part of it, once it is known that training could have given it.

    Nothing is too small, as experts are pruned or decay. Scales and zero points clear nearly every matrix.
    """
    if not weight.codes.numel():
        return weight
    bound, off_centre = _bound(weight, name), _has_zeros_off_centre(weight)
    if (bound <= MAX_USUAL_INWARD_WEIGHT and not off_centre) or role_of(name) is Role.OTHER:
        return weight
    advice = "the checkpoint is damaged, or its config does not say what its tensors mean"
    if bound > MAX_WEIGHT and not (largest := float(weight.dequantize().abs().max())) <= MAX_WEIGHT:
        raise QmoeError(f"{name} has a weight of size {largest:.3g}, which no trained model has; {advice}")
    if weight.shape[0] < _SAMPLED_ROWS:  # A few rows may all be outliers.
        return weight
    rows = torch.arange(_SAMPLED_ROWS, device="cpu") * weight.shape[0] // _SAMPLED_ROWS
    sample = weight.dequantize_rows(rows)
    limit = MAX_USUAL_INWARD_WEIGHT if _INWARD.search(name) else MAX_USUAL_WEIGHT
    if bound > limit and (share := float((sample.abs() > limit).float().mean())) > 0.25:
        raise QmoeError(
            f"{name} has {share:.0%} of its weights above {limit} in size, as no trained model has; {advice}"
        )
    if off_centre and role_of(name) is Role.PROJECTION and sample.min() < 0 < sample.max():
        assert weight.scale is not None
        steps = sample.mean(1) / weight.scale[rows].float().mean(1)
        if max(int(((steps - shift).abs() < 0.35).sum()) for shift in (-1, 1)) >= 0.75 * _SAMPLED_ROWS:
            raise QmoeError(
                f"{name} is centred one step away from zero, as no trained model is: its zero points are off "
                "by one. In GPTQ, `checkpoint_format` then says gptq for gptq_v2, or the reverse"
            )
    return weight


def _has_zeros_off_centre(weight: QuantizedTensor) -> bool:
    # In wider codes, one step is too small a shift to be told from a matrix's own mean.
    if weight.zero is None or weight.scheme.bits > 4:
        return False
    return abs(float(weight.zero.float().mean()) - (2**weight.scheme.bits - 1) / 2) > 0.25


def _bound(weight: QuantizedTensor, name: str) -> float:
    """A size that no weight passes, found without reading quantized codes."""
    scheme = weight.scheme
    if scheme.is_float:
        return _peak(weight.codes, name)
    bound = {Element.E4M3: E4M3_MAX, Element.E2M1: E2M1_MAX}.get(scheme.element, 2.0**scheme.bits)
    if scheme.scale_code is ScaleCode.E4M3:
        bound *= E4M3_MAX
    elif weight.scale is not None:
        is_coded = scheme.scale_code is ScaleCode.E8M0
        bound *= _peak(decode_scales(weight.scale.max(), ScaleCode.E8M0) if is_coded else weight.scale, name)
    if weight.offset is not None:
        bound += _peak(weight.offset, name)
    return bound if weight.row_scale is None else bound * _peak(weight.row_scale, name)


def _peak(values: Tensor, name: str) -> float:
    ends = [abs(float(end)) for end in values.aminmax()] if values.numel() else [0.0]
    if not all(map(math.isfinite, ends)):
        raise QmoeError(f"{name} holds or gives NaN or infinity; the checkpoint is damaged")
    return max(ends)
