"""After loading, run every kernel variant that a weight can reach, and compare it with the reference.

Nothing then compiles while serving, and a miscompiled kernel is an error, never a wrong token. Each check
runs once for each kind of weight. Back ends that are compiled ahead of time check a small stand-in.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qmoe_kernels.activation import SWIGLU, Activation
from qmoe_kernels.backend import get_library
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.embedding import embedding
from qmoe_kernels.ops.fused_moe import fused_moe, is_fusable
from qmoe_kernels.ops.matmul import matmul
from qmoe_kernels.options import is_batch_invariant
from qmoe_kernels.packed import PackedWeight, pack
from qmoe_kernels.quantizers import quantize
from qmoe_kernels.shards import stack

_PROBES = 7
"""Distinct token rows. Longer batches repeat them, so the reference runs once and stays small."""

_TOLERANCE = 0.04
_QUANTIZED_TOLERANCE = 0.25
"""As shares of a row's largest value. An activation on the edge between two codes may take either."""

_checked: set[Hashable] = set()


def random_values(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Leaves the global generator, which the user may have seeded, alone."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)


def _stand_in(weight: PackedWeight, shape: tuple[int, ...]) -> PackedWeight:
    values = random_values(shape, torch.bfloat16, weight.device) / shape[-1] ** 0.5
    spec = weight.spec
    return pack(quantize(values, spec.scheme), spec.backend, False if spec.weight_only else None)


def _as_reference(weight: PackedWeight, experts: list[int] | None = None) -> PackedWeight:
    tensor = weight.unpack() if experts is None else stack([weight[expert].unpack() for expert in experts])
    return pack(tensor, "reference", weight.spec.quantize_input)


def _key(weights: Sequence[PackedWeight], *settings: Hashable) -> Hashable:
    """Shapes count only where they choose among compiled variants."""
    kinds = tuple(
        (weight.spec if weight.spec.backend == "triton" else replace(weight.spec, shape=()), weight.device)
        for weight in weights
    )
    return kinds, is_batch_invariant(), *settings


def _dtype_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def agrees(found: Tensor, expected: Tensor, quantized: bool = False) -> bool:
    """Element by element. Rows that the reference cannot give as finite numbers say nothing."""
    tolerance = _QUANTIZED_TOLERANCE if quantized else _TOLERANCE
    bound = tolerance * expected.abs().amax(-1, keepdim=True).float() + torch.finfo(expected.dtype).tiny
    return bool((((found.float() - expected).abs_() <= bound) | ~bound.isfinite()).all())


def _compare(
    op: str,
    weights: Sequence[PackedWeight],
    counts: Iterable[int],
    run: Callable[[Tensor], Tensor],
    expected: Tensor,
) -> None:
    """`run` takes the probes that make up a batch."""
    quantized = any(weight.spec.quantize_input for weight in weights)
    for tokens in counts:
        probes = torch.arange(tokens, device=expected.device) % _PROBES
        if not agrees(run(probes), expected[probes], quantized):
            weight = weights[-1]
            raise QmoeError(
                f"{op} ({weight.kernel}) disagrees with the reference for {tokens} tokens on "
                f"{' and '.join(f'{part.spec.scheme} {list(part.shape)}' for part in weights)}; "
                "please report it with the output of `qmoe doctor`. QMOE_BACKEND=reference avoids the kernel"
            )


@torch.no_grad()
def check_matmul(weight: PackedWeight, dtype: torch.dtype, bias: Tensor | None = None) -> None:
    """`matmul` on activations of `dtype`, for any number of tokens."""
    key = _key([weight], "matmul", dtype, _dtype_of(bias))
    if key in _checked or 0 in weight.shape:
        return
    counts = [1, _PROBES]
    if weight.spec.backend == "triton":
        counts = get_library("triton").matmul_token_counts(weight, dtype)
    else:
        weight, bias = _stand_in(weight, (32, 256)), None
    x = random_values((_PROBES, weight.shape[1]), dtype, weight.device)
    expected = matmul(x, _as_reference(weight), bias)
    _compare("matmul", [weight], counts, lambda probes: matmul(x[probes], weight, bias), expected)
    _checked.add(key)


@torch.no_grad()
def check_embedding(weight: PackedWeight, dtype: torch.dtype) -> None:
    """`embedding` with results of `dtype`."""
    key = _key([weight], "embedding", dtype)
    if key in _checked or 0 in weight.shape:
        return
    if weight.spec.backend != "triton":
        weight = _stand_in(weight, (32, 256))
    ids = torch.arange(_PROBES, device=weight.device) * (weight.shape[0] - 1) // (_PROBES - 1)
    expected = embedding(ids, _as_reference(weight), dtype)
    _compare("embedding", [weight], [_PROBES], lambda probes: embedding(ids[probes], weight, dtype), expected)
    _checked.add(key)


@torch.no_grad()
def check_moe(
    gate_up: Sequence[PackedWeight],
    down: PackedWeight,
    top_k: int,
    dtype: torch.dtype,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = SWIGLU,
    weight_on_input: bool = False,
) -> None:
    """`fused_moe` for any number of tokens, whether it runs fused or as grouped matmuls."""
    fused = is_fusable(gate_up, down)
    settings = (top_k, dtype, _dtype_of(gate_up_bias), _dtype_of(down_bias), activation, weight_on_input)
    key = _key([*gate_up, down], "fused_moe", fused, *settings)
    if key in _checked or 0 in (*down.shape, top_k):
        return
    counts = [1, _PROBES]
    if down.spec.backend == "triton":
        counts = get_library("triton").moe_token_counts(gate_up, down, top_k, dtype, fused)
    else:
        rows = 64 * (1 + activation.gated) // len(gate_up)
        gate_up, down = [_stand_in(part, (2, rows, 128)) for part in gate_up], _stand_in(down, (2, 128, 64))
        gate_up_bias = down_bias = None

    # The probes go to the first, the middle and the last expert, and now and then to none.
    (experts, hidden, _), device = down.shape, down.device
    chosen = sorted({0, experts // 2, experts - 1})
    places = (torch.arange(_PROBES * top_k, device=device).view(_PROBES, top_k) + 1) % (len(chosen) + 1) - 1
    ids = torch.tensor([*chosen, -1], device=device)[places]
    x, shares = (
        random_values((_PROBES, hidden), dtype, device),
        random_values(places.shape, torch.float32, device).sigmoid(),
    )

    def layer(x: Tensor, index: Tensor, shares: Tensor, kept: list[int] | None = None) -> Tensor:
        *first, second = (part if kept is None else _as_reference(part, kept) for part in (*gate_up, down))
        biases = [bias if bias is None or kept is None else bias[kept] for bias in (gate_up_bias, down_bias)]
        return fused_moe(
            *(x, first, second, index, shares),
            gate_up_bias=biases[0],
            down_bias=biases[1],
            activation=activation,
            weight_on_input=weight_on_input,
        )

    expected = layer(x, places, shares, chosen)
    _compare("fused_moe", [*gate_up, down], counts, lambda at: layer(x[at], ids[at], shares[at]), expected)
    _checked.add(key)
