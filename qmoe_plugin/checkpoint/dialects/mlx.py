"""MLX's affine, mxfp4, mxfp8 and nvfp4 modes, as mlx-lm writes them."""

import re
from collections.abc import Callable
from typing import Literal

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.codes import E2M1_MAX, E4M3_MAX
from qmoe_kernels.schemes import AFFINE_BITS, AFFINE_GROUPS, MXFP4, MXFP8, NVFP4, Shift, affine
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.dialects.mlx_models import MlxModel
from qmoe_plugin.checkpoint.dialects.settings import BlockSize, parse_settings
from qmoe_plugin.checkpoint.matrix import Factor, StoredMatrix
from qmoe_plugin.checkpoint.modules import Module
from qmoe_plugin.checkpoint.raw import RawTensor
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.stored import StoredWeight

_FLOAT_MODES = {"mxfp4": MXFP4, "mxfp8": MXFP8, "nvfp4": NVFP4}
_AFFINE_SCHEMES = [affine(bits, group) for bits in AFFINE_BITS for group in AFFINE_GROUPS]
_GLOBAL_SCALES: dict[str, Callable[[Tensor], Tensor]] = {
    "global_scale": lambda amax: amax / (E2M1_MAX * E4M3_MAX),
    # mlx-vlm keeps ModelOpt's and compressed-tensors' as they were.
    "weight_scale_2": torch.clone,
    "weight_global_scale": torch.reciprocal,
}
_READS_HIDDEN = re.compile(
    r"(^|\.)(self_attn\.([qkv]|q_a)_proj|kv_a_proj_with_mqa|in_proj\w*|gate|router|shared_expert_gate"
    r"|(gate|up)_proj|embed_tokens|lm_head)$"
)


class _Settings(BaseModel):
    mode: Literal["affine", "mxfp4", "mxfp8", "nvfp4"] = "affine"
    bits: PositiveInt | None = None
    group_size: BlockSize | None = None


def _scheme(settings: Config) -> Scheme:
    parsed = parse_settings(_Settings, settings)
    if parsed.bits == 1:
        raise QmoeError("1-bit MLX weights are not supported")
    return _FLOAT_MODES.get(parsed.mode) or affine(parsed.bits or 4, parsed.group_size or 64)


class Mlx(MlxModel):
    name = "mlx"

    def __init__(self, settings: Config, config: Config) -> None:
        super().__init__(settings, config)
        self._default = _scheme(settings)
        # A module's entry inherits nothing from the top level.
        self._entries = {name: _scheme(entry) for name, entry in settings.items() if isinstance(entry, dict)}
        self._rows: dict[str, int] = {}

    def restore(self, modules: list[Module]) -> tuple[list[Module], dict[str, StoredWeight]]:
        modules, weights = super().restore(modules)
        matrices = ((module.name, module.parts.get("weight")) for module in modules)
        self._rows = {name: codes.shape[-2] for name, codes in matrices if codes and len(codes.shape) > 1}
        return modules, weights

    def quantized(self, module: Module) -> StoredMatrix:
        codes = module.matrix("weight", torch.uint32)
        scale = module.matrix("scales", torch.uint8, *FLOAT_DTYPES)
        scheme = self._entries.get(codes.name.removesuffix(".weight")) or self._infer(module, codes, scale)
        present = [suffix for suffix in _GLOBAL_SCALES if suffix in module.parts and scheme == NVFP4]
        return StoredMatrix(
            module.name,
            (codes.shape[0], codes.shape[1] * 32 // scheme.bits),
            scheme,
            codes,
            scale,
            offset=module.require("biases") if scheme.shift is Shift.OFFSET else None,
            row_scale=Factor(module.require(*present), _GLOBAL_SCALES[present[0]]) if present else None,
        )

    def _infer(self, module: Module, codes: RawTensor, scale: RawTensor) -> Scheme:
        """The scheme of a module with no entry: the top-level one, or the one that its shapes leave."""
        length = codes.shape[1] * 32
        kinds = _AFFINE_SCHEMES if scale.dtype in FLOAT_DTYPES else list(_FLOAT_MODES.values())
        fitting = [scheme for scheme in kinds if scheme.bits * scheme.block_k * scale.shape[1] == length]
        if self._default in fitting:
            # 4 bits in groups of 64 have the shapes of 8 bits in groups of 32, but twice the inputs.
            known = self._known_widths(module.name)
            others = [scheme for scheme in fitting if length // scheme.bits in known]
            return others[0] if len(others) == 1 else self._default
        if len(fitting) > 1:
            widths = self._known_widths(module.name) or self._likely_widths(module.name)
            fitting = [scheme for scheme in fitting if length // scheme.bits in widths]
        if len(fitting) != 1:
            raise QmoeError(
                f"{codes.name} ({codes}) and {scale.name} ({scale}) are not the config's {self._default}, "
                "and their shapes do not settle another scheme; give the module an entry in `quantization`"
            )
        return fitting[0]

    def _known_widths(self, module: str) -> list[int]:
        """Numbers among which the module's true number of inputs is sure to be, if any are known."""
        block, _, last = module.rpartition(".")
        config = self.text_config
        if last == "down_proj":
            return [self._rows[name]] if (name := f"{block}.up_proj") in self._rows else []
        if last == "o_proj" and (queries := self._rows.get(f"{block}.q_proj")) and "v_head_dim" not in config:
            # Where the queries' projection holds a gate too, it has twice the rows.
            heads, size = config.get("num_attention_heads"), config.get("head_dim")
            gated = isinstance(heads, int) and isinstance(size, int) and queries != heads * size
            return [queries, queries // 2] if gated else [queries]
        latent = config.get("moe_latent_size") or config.get("routed_expert_hidden_size")
        if _READS_HIDDEN.search(module) and role_of(module) is not Role.OTHER and not latent:
            return [config.get("hidden_size", 0)]
        return []

    def _likely_widths(self, module: str) -> list[int]:
        config = {key: size for key, size in self.text_config.items() if isinstance(size, int)}
        if module.endswith("down_proj"):
            sizes = {key: size for key, size in config.items() if "intermediate_size" in key and size}
            if "shared_expert" not in module:
                return [size for key, size in sizes.items() if "shared" not in key]
            shared = [size for key, size in sizes.items() if "shared" in key]
            routed = sizes.get("moe_intermediate_size") or sizes.get("intermediate_size", 0)
            return shared or [routed * (config.get("n_shared_experts") or 1)]
        if module.endswith("o_proj") and (head := config.get("v_head_dim") or config.get("head_dim")):
            return [head * config.get("num_attention_heads", 0)]
        return [config.get("hidden_size", 0)]
