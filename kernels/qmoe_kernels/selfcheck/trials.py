"""Layers with known answers. A few distinct tokens, the probes, are repeated to make a batch of any size."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from qmoe_kernels.activation import SWIGLU, Activation
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.embedding import embedding
from qmoe_kernels.ops.fused_moe import fused_moe, is_fusable
from qmoe_kernels.ops.masked_moe import masked_moe
from qmoe_kernels.ops.matmul import matmul
from qmoe_kernels.packed import PackedWeight, pack
from qmoe_kernels.protocol.backend import get_backend
from qmoe_kernels.protocol.groups import counted_rows
from qmoe_kernels.protocol.operands import Experts
from qmoe_kernels.quantizers import quantize
from qmoe_kernels.selfcheck.bounds import REQUANTIZED_TOLERANCE, TOLERANCE, wrong_rows
from qmoe_kernels.shards import stack

PROBES = 7
_MOST_BYTES = 1 << 29
_MASKED_ROWS = 67
"""A few more than the tallest tile has."""

Call = Callable[[], Tensor]


def random_values(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, seed: int = 0) -> Tensor:
    """Leaves the global generator, which the user may have seeded, alone."""
    generator = torch.Generator().manual_seed(sum(shape) + seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)


def _stand_in(weight: PackedWeight, shape: tuple[int, ...]) -> PackedWeight:
    values = random_values(shape, torch.bfloat16, weight.device) / shape[-1] ** 0.5
    spec = weight.spec
    return pack(quantize(values, spec.scheme), spec.backend, spec.quantize_activations)


def _as_reference(weight: PackedWeight, experts: list[int] | None = None) -> PackedWeight:
    tensor = weight.unpack() if experts is None else stack([weight[expert].unpack() for expert in experts])
    return pack(tensor, "reference", bool(weight.spec.quantize_activations))


def _repeated(probes: Tensor, tokens: int) -> Tensor:
    return probes[torch.arange(tokens, device=probes.device) % len(probes)]


def _dtype_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


@dataclass(eq=False)
class Trial(ABC):
    """An op on some weights. One that is not `tunable` keeps the rule's kernels while they pass."""

    _: KW_ONLY
    tunable: bool = True
    repeats: int = 4

    op = ""
    tolerance = TOLERANCE

    @property
    @abstractmethod
    def weights(self) -> Sequence[PackedWeight]: ...

    @property
    @abstractmethod
    def settings(self) -> Hashable:
        """What besides the weights' formats makes a variant of the kernels."""

    @abstractmethod
    def small(self) -> Self:
        """The same kinds of weight in a small shape, for back ends whose code does not depend on that."""

    @abstractmethod
    def probing(self, tokens: int, seed: int) -> Call:
        """A call with a batch of that seed's probes."""

    @abstractmethod
    def reference(self, seed: int) -> Tensor:
        """The reference's result for the probes."""

    @property
    def compiles(self) -> bool:
        return get_backend(self.weights[-1].spec.backend).compiles

    @property
    def problem(self) -> Any:
        """What the Triton back end may choose kernels for, if anything."""
        return None

    def token_counts(self) -> list[int]:
        """Without a problem, the batches that reach every variant."""
        return [1, PROBES]

    def batch(self, tokens: int) -> Call:
        return self.probing(tokens, 0)

    @property
    def token_bytes(self) -> int:
        return 4 * sum(self.weights[0].shape[-2:])

    @functools.cached_property
    def most_tokens(self) -> int:
        """As many as memory allows with ease. The interpreter has no device to fill, and is slow."""
        if (device := self.weights[0].device).type != "cuda":
            return PROBES
        return max(min(2 * _MOST_BYTES, torch.cuda.mem_get_info(device)[0] // 4) // self.token_bytes, PROBES)

    @functools.cached_property
    def _expected(self) -> dict[int, Tensor]:
        return {}

    def _wrong_rows(self, tokens: int, seed: int) -> Tensor:
        if seed not in self._expected:
            self._expected[seed] = self.reference(seed)
        return wrong_rows(self.probing(tokens, seed)(), self._expected[seed], self.tolerance)

    def verify(self, tokens: int) -> None:
        """Raises unless a batch of that size agrees with the reference, and gives the same bits each time."""
        wrong = self._wrong_rows(tokens, 0)
        # One large activation that takes the next code can move its whole row. That depends on the token's
        # values, where a fault of the kernel depends on its place, so such a row gets two other tokens.
        for seed in (1, 2) * (self.tolerance > TOLERANCE):
            if wrong.any():
                wrong &= self._wrong_rows(tokens, seed)
        call, fault = self.batch(tokens), "disagrees with the reference" if wrong.any() else ""
        if not fault:
            first = call().view(torch.uint8)
            if not all(torch.equal(call().view(torch.uint8), first) for _ in range(self.repeats - 1)):
                fault = "gives results that differ between repeats"
        if fault:
            formats = " and ".join(f"{part.spec.scheme} {list(part.shape)}" for part in self.weights)
            raise QmoeError(f"{self.op} ({self.weights[-1].kernel}) {fault} for {tokens} tokens on {formats}")


@dataclass(eq=False)
class MatmulTrial(Trial):
    """`matmul` on activations of `dtype`."""

    weight: PackedWeight
    dtype: torch.dtype
    bias: Tensor | None = None

    op = "matmul"

    @property
    def weights(self) -> Sequence[PackedWeight]:
        return (self.weight,)

    @property
    def settings(self) -> Hashable:
        return self.dtype, _dtype_of(self.bias)

    @property
    def problem(self) -> Any:
        from qmoe_kernels.triton.ops.linear import linear_problem

        return linear_problem(self.weight, self.dtype, self.bias)

    def small(self) -> Self:
        return replace(self, weight=_stand_in(self.weight, (32, 256)), bias=None)

    def _probes(self, seed: int) -> Tensor:
        return random_values((PROBES, self.weight.shape[1]), self.dtype, self.weight.device, seed)

    def probing(self, tokens: int, seed: int) -> Call:
        return functools.partial(matmul, _repeated(self._probes(seed), tokens), self.weight, self.bias)

    def reference(self, seed: int) -> Tensor:
        return matmul(self._probes(seed), _as_reference(self.weight), self.bias)


@dataclass(eq=False)
class EmbeddingTrial(Trial):
    """`embedding` with results of `dtype`."""

    weight: PackedWeight
    dtype: torch.dtype

    op = "embedding"

    @property
    def weights(self) -> Sequence[PackedWeight]:
        return (self.weight,)

    @property
    def settings(self) -> Hashable:
        return self.dtype

    def small(self) -> Self:
        return replace(self, weight=_stand_in(self.weight, (32, 256)))

    def token_counts(self) -> list[int]:
        return [min(self.most_tokens, 1024)]

    def _ids(self) -> Tensor:
        return torch.arange(PROBES, device=self.weight.device) * (self.weight.shape[0] - 1) // (PROBES - 1)

    def probing(self, tokens: int, seed: int) -> Call:
        return functools.partial(embedding, _repeated(self._ids(), tokens), self.weight, self.dtype)

    def reference(self, seed: int) -> Tensor:
        return embedding(self._ids(), _as_reference(self.weight), self.dtype)


@dataclass(eq=False)
class MoeTrial(Trial):
    """`fused_moe`, whether it runs fused or as grouped matmuls."""

    gate_up: Sequence[PackedWeight]
    down: PackedWeight
    top_k: int
    dtype: torch.dtype
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: Activation = SWIGLU
    weight_on_input: bool = False
    layer_experts: int | None = None

    op = "fused_moe"

    def __post_init__(self) -> None:
        if self.down.spec.quantize_activations and self.down.spec.input_scheme is not None:
            self.tolerance = REQUANTIZED_TOLERANCE[self.down.spec.input_scheme.bits]

    @property
    def weights(self) -> Sequence[PackedWeight]:
        return (*self.gate_up, self.down)

    @property
    def settings(self) -> Hashable:
        biases = _dtype_of(self.gate_up_bias), _dtype_of(self.down_bias)
        options = self.activation, self.weight_on_input, self.layer_experts or self.down.shape[0]
        return self.top_k, self.dtype, *biases, *options, is_fusable(self.gate_up, self.down)

    @property
    def problem(self) -> Any:
        from qmoe_kernels.triton.ops.moe import moe_problem

        if not is_fusable(self.gate_up, self.down):
            return None
        rest = self.gate_up_bias, self.down_bias, self.activation, self.weight_on_input
        layer = Experts(self.gate_up[0], self.down, self.layer_experts or self.down.shape[0], *rest)
        return moe_problem(layer, self.dtype, self.top_k)

    @property
    def token_bytes(self) -> int:
        return 4 * self.top_k * sum(self.down.shape[1:])

    def small(self) -> Self:
        rows = 64 * (1 + self.activation.gated) // len(self.gate_up)
        gate_up = [_stand_in(part, (2, rows, 128)) for part in self.gate_up]
        down = _stand_in(self.down, (2, 128, 64))
        return replace(
            self, gate_up=gate_up, down=down, gate_up_bias=None, down_bias=None, layer_experts=None
        )

    def token_counts(self) -> list[int]:
        if not self.compiles:
            return super().token_counts()
        from qmoe_kernels.triton.ops.matmuls import grouped_token_counts

        return grouped_token_counts(self.weights, self.top_k, self.dtype)

    @property
    def _chosen(self) -> list[int]:
        """The probes go to the first, the middle and the last expert, and now and then to none."""
        return sorted({0, self.down.shape[0] // 2, self.down.shape[0] - 1})

    def _probes(self, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens, their experts' places among the chosen, and their shares."""
        shape, device = (PROBES, self.top_k), self.down.device
        places = (torch.arange(PROBES * self.top_k, device=device).view(shape) + 1) % (
            len(self._chosen) + 1
        ) - 1
        x = random_values((PROBES, self.down.shape[1]), self.dtype, device, seed)
        return x, places, random_values(shape, torch.float32, device).sigmoid()

    def _call(self, x: Tensor, index: Tensor, shares: Tensor) -> Call:
        return functools.partial(
            fused_moe,
            *(x, self.gate_up, self.down, index, shares),
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            activation=self.activation,
            weight_on_input=self.weight_on_input,
            layer_experts=self.layer_experts,
        )

    def probing(self, tokens: int, seed: int) -> Call:
        x, places, shares = (_repeated(part, tokens) for part in self._probes(seed))
        return self._call(x, torch.tensor([*self._chosen, -1], device=x.device)[places], shares)

    def batch(self, tokens: int) -> Call:
        """Each token chooses among all the layer's experts, of which these are the first."""
        x, _, shares = (_repeated(part, tokens) for part in self._probes(0))
        held, generator = self.down.shape[0], torch.Generator().manual_seed(0)
        index = torch.randint(self.layer_experts or held, shares.shape, generator=generator, device="cpu")
        index[0, 0] = 0
        return self._call(x, index.masked_fill(index >= held, -1).to(x.device), shares)

    def reference(self, seed: int) -> Tensor:
        return self._on_reference()._call(*self._probes(seed))()

    def _on_reference(self) -> Self:
        """With only the chosen experts."""
        kept = self._chosen
        first, second = (None if bias is None else bias[kept] for bias in (self.gate_up_bias, self.down_bias))
        *gate_up, down = (_as_reference(part, kept) for part in self.weights)
        return replace(self, gate_up=gate_up, down=down, gate_up_bias=first, down_bias=second)


@dataclass(eq=False)
class MaskedMoeTrial(MoeTrial):
    """`masked_moe`, with NaN in its padding. Here `tokens` are the rows that it expects for each expert."""

    op = "masked_matmul"

    @property
    def problem(self) -> None:
        return None

    def token_counts(self) -> list[int]:
        if not self.compiles:
            return [PROBES]
        from qmoe_kernels.triton.ops.matmuls import masked_row_counts

        return masked_row_counts(self.weights, self.dtype)

    def on_rows(self, rows: int, expected: int, seed: int, chosen: list[int]) -> Call:
        """The chosen experts' results, row by row. The others have half as many rows."""
        (experts, hidden, _), device = self.down.shape, self.down.device
        counts = torch.full((experts,), rows // 2, dtype=torch.int32, device=device)
        counts[chosen] = rows
        probes = _repeated(random_values((PROBES, hidden), self.dtype, device, seed), rows + 1)
        x = torch.where(counted_rows(counts, rows + 1)[..., None], probes, torch.nan)
        layer = self.gate_up, self.down, self.gate_up_bias, self.down_bias, self.activation

        def call() -> Tensor:
            out = masked_moe(torch.empty_like(x), x, counts, expected, *layer)
            return out[chosen, :rows].transpose(0, 1).flatten(0, 1)

        return call

    def probing(self, tokens: int, seed: int) -> Call:
        return self.on_rows(min(self.most_tokens, _MASKED_ROWS), tokens, seed, self._chosen)

    def batch(self, tokens: int) -> Call:
        return self.probing(tokens, 0)

    def reference(self, seed: int) -> Tensor:
        return self._on_reference().on_rows(PROBES, PROBES, seed, [*range(len(self._chosen))])()
