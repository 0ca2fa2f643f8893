"""`QuantLinear`."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from qmoe_kernels import QmoeError, QuantizedTensor, Scheme, matmul, quantize
from qmoe_kernels.compat import children_of
from qmoe_kernels.selfcheck import MatmulTrial, Trial
from qmoe_kernels.shards import join_rows
from qmoe_layers.embedding import QuantEmbedding
from qmoe_layers.weight import WeightModule, check_at_first_use, frozen


class QuantLinear(nn.Module):
    """`nn.Linear` over a frozen, quantized weight. Gradients reach the input.

    The rows of the weight are a list of `segments`, so fused projections can each have their own scheme.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: Scheme | str = "int4-g64",
    ) -> None:
        fresh = nn.Linear(in_features, out_features, bias, device, dtype)
        self._assemble([WeightModule(quantize(fresh.weight, scheme))], fresh.bias)

    def _assemble(self, segments: list[WeightModule], bias: Tensor | None) -> Self:
        nn.Module.__init__(self)  # A subclass may also be an `nn.Linear`.
        self.segments: Sequence[WeightModule] = nn.ModuleList(segments)  # type: ignore[assignment]
        self.heights = [segment.shape[0] for segment in segments]
        self.in_features, self.out_features = segments[0].shape[-1], sum(self.heights)
        if len(segments[0].shape) != 2:
            raise QmoeError(f"a linear layer needs a weight of shape [N, K], found {list(segments[0].shape)}")
        if bias is not None and bias.shape != (self.out_features,):
            raise QmoeError(f"expected a bias of shape [{self.out_features}], found {list(bias.shape)}")
        self.bias = frozen(bias)
        return self

    @classmethod
    def from_float(cls, linear: nn.Linear, scheme: Scheme | str) -> Self:
        return cls.from_quantized(quantize(linear.weight, scheme), linear.bias)

    @classmethod
    def from_quantized(
        cls,
        weight: QuantizedTensor | Sequence[QuantizedTensor],
        bias: Tensor | None = None,
        *,
        quantize_activations: bool | None = None,
    ) -> Self:
        """From a weight [N, K], or from the projections of a fused layer, in order."""
        parts = [weight] if isinstance(weight, QuantizedTensor) else join_rows(weight)
        return cls.__new__(cls)._assemble([WeightModule(part, quantize_activations) for part in parts], bias)

    @classmethod
    def tied_to(cls, embedding: QuantEmbedding, bias: Tensor | None = None) -> Self:
        """An output head that shares the embedding's one copy of the weight."""
        return cls.__new__(cls)._assemble([embedding.table], bias)

    def forward(self, input: Tensor) -> Tensor:
        return self.project(input, self.bias)

    def project(self, x: Tensor, bias: Tensor | None, coarse: bool = False) -> Tensor:
        """`x @ weight.T + bias`, with this bias in place of the layer's. `coarse` is as for `matmul`."""
        segments = [segment.packed for segment in children_of(self, "segments")]
        detail = bias is None, *[segment.key for segment in segments[1:]]
        check_at_first_use(segments[0], x, detail, lambda: self.trials(x.dtype, bias))
        if len(segments) == 1:
            return matmul(x, segments[0], bias, coarse=coarse)
        biases = [None] * len(segments) if bias is None else bias.split(self.heights)
        return torch.cat(
            [matmul(x, w, part, coarse=coarse) for w, part in zip(segments, biases, strict=True)], dim=-1
        )

    def trials(self, dtype: torch.dtype, bias: Tensor | None, tunable: bool = True) -> list[Trial]:
        """What checks the kernels of `project`."""
        biases = [None] * len(self.heights) if bias is None else bias.split(self.heights)
        pairs = zip(self.segments, biases, strict=True)
        return [MatmulTrial(segment.packed, dtype, part, tunable=tunable) for segment, part in pairs]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A float copy of the weight, [out_features, in_features]."""
        return torch.cat([segment.unpack().dequantize(dtype) for segment in self.segments])

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )
