"""`QuantEmbedding`."""

from typing import Self

import torch
from torch import Tensor, nn

from qmoe_kernels import QmoeError, QuantizedTensor, Scheme, embedding, matmul, quantize
from qmoe_kernels.selfcheck import EmbeddingTrial, MatmulTrial, Trial
from qmoe_layers.weight import WeightModule, check_at_first_use


class QuantEmbedding(nn.Module):
    """`nn.Embedding` over a frozen, quantized table. Rows come out in the module's dtype."""

    _dtype_marker: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        scheme: Scheme | str = "int4-g64",
    ) -> None:
        fresh = nn.Embedding(num_embeddings, embedding_dim, padding_idx, device=device, dtype=dtype)
        self._assemble(quantize(fresh.weight, scheme), fresh.weight.dtype, fresh.padding_idx)

    def _assemble(self, weight: QuantizedTensor, dtype: torch.dtype, padding_idx: int | None) -> Self:
        super().__init__()
        if len(weight.shape) != 2:
            raise QmoeError(f"an embedding needs a weight of shape [N, K], found {list(weight.shape)}")
        self.table = WeightModule(weight, quantize_activations=False)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx = padding_idx
        # An empty buffer, so that casting the module changes the dtype of its output.
        self.register_buffer(
            "_dtype_marker", torch.empty(0, dtype=dtype, device=weight.device), persistent=False
        )
        return self

    @classmethod
    def from_float(cls, embedding: nn.Embedding, scheme: Scheme | str) -> Self:
        if embedding.max_norm is not None:
            raise QmoeError("an embedding with max_norm rewrites its rows, so it cannot be quantized")
        weight = embedding.weight
        return cls.from_quantized(quantize(weight, scheme), weight.dtype, embedding.padding_idx)

    @classmethod
    def from_quantized(
        cls, weight: QuantizedTensor, dtype: torch.dtype = torch.float32, padding_idx: int | None = None
    ) -> Self:
        return cls.__new__(cls)._assemble(weight, dtype, padding_idx)

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype_marker.dtype

    def forward(self, input: Tensor) -> Tensor:
        table = self.table.packed
        check_at_first_use(table, input, self.dtype, lambda: [self.trial()])
        return embedding(input, table, self.dtype)

    def project(self, x: Tensor, bias: Tensor | None = None, coarse: bool = False) -> Tensor:
        """`x @ table.T + bias`: the table as an output head."""
        table = self.table.packed
        check_at_first_use(table, x, bias is None, lambda: self.trials(x.dtype, bias))
        return matmul(x, table, bias, coarse=coarse)

    def trial(self) -> Trial:
        """What checks the kernel of `forward`."""
        return EmbeddingTrial(self.table.packed, self.dtype)

    def trials(self, dtype: torch.dtype, bias: Tensor | None, tunable: bool = True) -> list[Trial]:
        """What checks the kernels of `project`."""
        return [MatmulTrial(self.table.packed, dtype, bias, tunable=tunable)]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A float copy of the table, [num_embeddings, embedding_dim]."""
        return self.table.unpack().dequantize(dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
