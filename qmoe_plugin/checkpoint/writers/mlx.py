"""MLX, as mlx-lm loads it: its quantized weights, names, norms and config keys."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from qmoe_kernels import QmoeError, QuantizedTensor, Scheme
from qmoe_kernels.codes import E2M1_MAX, E4M3_MAX
from qmoe_kernels.schemes import AFFINE_GROUPS, MXFP4, MXFP8, NVFP4, Element, Shift
from qmoe_plugin.checkpoint.config import Config, text_config
from qmoe_plugin.checkpoint.dialects.mlx_models import refuse_folded_multipliers, shifted_norms
from qmoe_plugin.checkpoint.families import family_of
from qmoe_plugin.checkpoint.roles import Role, is_head, role_of
from qmoe_plugin.checkpoint.stored import StoredProjection, StoredTensor, StoredWeight, read_values
from qmoe_plugin.checkpoint.unused import is_unused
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
        if weight.name.endswith(".kv_b_proj"):
            return "mlx-lm splits this projection by head, and would quantize it a second time"
        if role_of(weight.name) is Role.ROUTER and "n_routed_experts" in text_config(self.contents.config):
            return "mlx-lm keeps this family's routers in float"
        return None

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
        return with_older_keys(super().config())

    def pieces(self) -> list[Piece]:
        # mlx-lm refuses tensors that it has no use for, and reads only the files named model*.
        return [replace(x, file="extra") if self._is_extra(x.name) else x for x in super().pieces()]

    def _is_extra(self, name: str) -> bool:
        """Whether mlx-lm has no use for a tensor, as for a second copy of a tied head."""
        tied = text_config(self.contents.config).get("tie_word_embeddings")
        return is_unused(name, self.contents.config) or bool(tied and is_head(name))

    def _stack_name(self, projection: StoredProjection) -> str:
        """The module that holds `<block>.experts.<projection>`."""
        block, _, role = projection.name.rsplit(".", 2)
        if self.contents.experts[f"{block}.experts"].gate is None:
            role = {"up_proj": "fc1", "down_proj": "fc2"}[role]
        return f"{block}.{self.family.mlx_holder}.{role}"

    def _encode(self, weight: StoredWeight) -> dict[str, Tensor]:
        tensors, name = super()._encode(weight), weight.name
        if "global_scale" in tensors and name in self.contents.weights:
            raise QmoeError(f"mlx cannot hold {name} in nvfp4: only experts can have a tensor-wide scale")
        return tensors

    def _tensor(self, name: str, tensor: StoredTensor) -> dict[str, Tensor]:
        """The inverse of the reader's `restore_tensor`."""
        values, config = read_values(tensor), self.contents.config
        if name.endswith("conv1d.weight") and values.ndim == 3 and values.shape[1] == 1:
            values = values.mT
        elif (norms := shifted_norms(config)) and re.search(norms, name):
            # mlx-lm computes in the dtype of the norms that it uses. The others need not be rounded.
            values = (values.float() + 1).to(torch.float32 if is_unused(name, config) else self.dtype)
        return {name: values}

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


def with_older_keys(config: Config) -> Config:
    """Add the keys that transformers wrote before version 5, which are the ones that mlx-lm reads."""
    older: Config = {}
    if isinstance(nested := config.get("text_config"), dict):
        config = config | {"text_config": with_older_keys(nested)}
    if "rope_theta" in (rope := dict(config.get("rope_parameters") or {})):
        older |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        kind = rope.get("rope_type", "default")
        older["rope_scaling"] = None if kind == "default" else {"type": kind} | rope
    needed = family_of(config).mlx_keys
    if "num_experts" in needed and "num_local_experts" in config:
        older["num_experts"] = config["num_local_experts"]
    if "head_dim" in needed:
        older["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    if "dtype" in config:
        older["torch_dtype"] = config["dtype"]
    return older | config
