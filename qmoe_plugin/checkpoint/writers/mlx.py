"""MLX, as mlx-lm loads it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from qmoe_kernels import QmoeError, QuantizedTensor, Scheme
from qmoe_kernels.codes import E2M1_MAX, E4M3_MAX
from qmoe_kernels.schemes import AFFINE_GROUPS, MXFP4, MXFP8, NVFP4, Element, Shift
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.dialects.mlx_models import refuse_folded_multipliers
from qmoe_plugin.checkpoint.stored import StoredProjection, StoredTensor, StoredWeight, read_values
from qmoe_plugin.checkpoint.writers import mlx_models
from qmoe_plugin.checkpoint.writers.base import Piece, Writer, tensor_nbytes, tensor_scale, under, with_offset


class MlxWriter(Writer):
    name = framework = "mlx"
    integer_shift = Shift.OFFSET
    has_activations, has_embeddings, has_tensor_scales = False, True, False

    def scheme_refusal(self, weight: StoredWeight) -> str | None:
        scheme = weight.scheme
        if scheme.shift is Shift.ZERO_POINT:
            return f"it has float offsets, not zero points; use {replace(scheme, shift=Shift.OFFSET)}"
        is_affine = scheme.element is Element.UINT and scheme.block_k in AFFINE_GROUPS
        if not is_affine and scheme not in (MXFP4, MXFP8, NVFP4):
            return "its schemes are int<bits>-g<group>, mxfp4, mxfp8 and nvfp4"
        return None

    def module_refusal(self, weight: StoredWeight) -> str | None:
        if weight.shape[1] % max(weight.scheme.block_k, 32):
            return f"its {weight.shape[1]} inputs are not whole groups"
        return mlx_models.refusal(weight.name, self.contents.config)

    def check(self) -> None:
        super().check()
        refuse_folded_multipliers(self.contents.config)
        for projection in self.contents.projections():
            self._require_alike(projection.weights, "it stacks a projection's experts in one tensor")

    def encode(self, weight: QuantizedTensor) -> dict[str, Tensor]:
        if weight.scheme.shift is Shift.SYMMETRIC:
            weight = with_offset(weight)
        terms = {"scales": weight.scale, "biases": weight.offset}
        if weight.scheme == NVFP4 and (scale := tensor_scale(weight)[0]) != 1:
            terms["global_scale"] = scale * (E2M1_MAX * E4M3_MAX)
        present = {suffix: term for suffix, term in terms.items() if term is not None}
        return {"weight": weight.codes.flatten().view(torch.uint32).view(len(weight.codes), -1)} | present

    def settings(self) -> Config:
        schemes = {name: weight.scheme for name, weight in self.contents.weights.items()}
        schemes |= {self._stack_name(part): part.weights[0].scheme for part in self.contents.projections()}
        entries = {name: _entry(scheme) for name, scheme in schemes.items() if not scheme.is_float}
        usual = _entry(Counter(weight.scheme for weight in self.quantized).most_common(1)[0][0])
        settings = usual | {name: entry for name, entry in entries.items() if entry != usual}
        return {"quantization": settings, "quantization_config": settings}

    def config(self) -> Config:
        return mlx_models.with_older_keys(super().config())

    def pieces(self) -> list[Piece]:
        # mlx-lm refuses tensors that it has no use for, and reads only the files named model*.
        return [
            replace(piece, file="extra") if mlx_models.is_extra(piece.name, self.contents.config) else piece
            for piece in super().pieces()
        ]

    def _stack_name(self, projection: StoredProjection) -> str:
        """The module that holds `<block>.experts.<projection>`."""
        block, _, role = projection.name.rsplit(".", 2)
        if self.contents.experts[f"{block}.experts"].gate is None:
            role = {"up_proj": "fc1", "down_proj": "fc2"}[role]
        return f"{block}.{self.family.mlx_holder}.{role}"

    def _matrix(self, name: str, weight: StoredWeight) -> Piece:
        def read() -> dict[str, Tensor]:
            tensors = self._encode(weight)
            if "global_scale" in tensors:
                raise QmoeError(f"mlx cannot hold {name} in nvfp4: only experts can have a tensor-wide scale")
            return under(name, tensors)

        return Piece(name, weight.nbytes, read)

    def _tensor(self, name: str, tensor: StoredTensor) -> Piece:
        def read() -> dict[str, Tensor]:
            return {name: mlx_models.rearranged(name, read_values(tensor), self.contents.config, self.dtype)}

        return Piece(name, tensor_nbytes(tensor), read)

    def _projection(self, projection: StoredProjection) -> Iterator[Piece]:
        name, bias = self._stack_name(projection), projection.bias

        def read() -> dict[str, Tensor]:
            experts = [self._encode(weight) for weight in projection.weights]
            unscaled = torch.tensor(E2M1_MAX * E4M3_MAX)
            suffixes = {suffix for expert in experts for suffix in expert}
            stacks = {key: torch.stack([expert.pop(key, unscaled) for expert in experts]) for key in suffixes}
            return under(name, stacks | ({"bias": read_values(bias)} if bias else {}))

        nbytes = sum(weight.nbytes for weight in projection.weights) + (tensor_nbytes(bias) if bias else 0)
        yield Piece(name, nbytes, read)


def _entry(scheme: Scheme) -> Config:
    mode = "affine" if scheme.element is Element.UINT else scheme.name
    return {"group_size": scheme.block_k, "bits": scheme.bits, "mode": mode}
