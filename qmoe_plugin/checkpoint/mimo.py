"""MiMo V2's fused FP8 `qkv_proj`, read as the `q_proj`, `k_proj` and `v_proj` of a float checkpoint.

It is stored as `num_key_value_heads` chunks [Q | K | V], one for each rank that it was quantized on. Each
chunk has its own grid of blocks. In any other format the matrix is a plain [Q | K | V].
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from qmoe_kernels import QmoeError, QuantizedTensor, Scheme
from qmoe_kernels.shards import join_rows
from qmoe_plugin.checkpoint.config import Config, text_config
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.matrix import StoredRows, take_part
from qmoe_plugin.checkpoint.modules import Module
from qmoe_plugin.checkpoint.stored import StoredWeight

_FUSED = re.compile(r".*layers\.(\d+)\.self_attn\.qkv_proj")
_SCALE = "weight_scale_inv"


def _read_heads(config: Config, prefix: str = "") -> Any:
    """Imports late, since a float checkpoint needs no pydantic."""
    from pydantic import BaseModel, PositiveInt

    from qmoe_plugin.checkpoint.dialects.settings import parse_settings

    class Heads(BaseModel):
        num_attention_heads: PositiveInt
        num_key_value_heads: PositiveInt
        head_dim: PositiveInt
        v_head_dim: PositiveInt | None = None

    return parse_settings(Heads, {key: config.get(prefix + key) for key in Heads.model_fields})


@dataclass(frozen=True)
class _Gathered:
    """One projection's rows from each chunk."""

    name: str
    parts: list[StoredRows]
    act_order: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    @property
    def scheme(self) -> Scheme:
        edges = [part.scheme.block_n for part in self.parts] + [part.shape[0] for part in self.parts[:-1]]
        return replace(self.parts[0].scheme, block_n=math.gcd(*edges))

    @property
    def input_scheme(self) -> Scheme | None:
        return self.parts[0].input_scheme

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def read(self, rows: range | None = None, columns: range | None = None) -> QuantizedTensor:
        (weight,) = join_rows([part.read(None, columns) for part in self.parts])
        return take_part(weight, rows, None)


def split_fused_qkv(
    modules: list[Module], dialect: Dialect, config: Config
) -> tuple[list[Module], dict[str, StoredWeight]]:
    """The other modules, and the weights that the fused ones hold."""
    if not re.search("mimo_?v2", f"{config.get('model_type')} {config.get('architectures')}", re.IGNORECASE):
        return modules, {}
    others = []
    weights: dict[str, StoredWeight] = {}
    for module in modules:
        codes, match = module.find("weight"), _FUSED.fullmatch(module.name)
        if match and codes and codes.dtype == torch.float8_e4m3fn:
            weights |= _split(module, int(match[1]), dialect, text_config(config))
        else:
            others.append(module)
    return others, weights


def _split(module: Module, layer: int, dialect: Dialect, config: Config) -> dict[str, StoredWeight]:
    codes, scale = module.matrix("weight", torch.float8_e4m3fn), module.find(_SCALE)
    if scale is None or len(scale.shape) != 2 or "bias" in module.parts:
        raise QmoeError(
            f"{module.name}: the order of a fused FP8 projection's rows is known only where it has blocks "
            f"in `{_SCALE}` and no bias"
        )
    heads = _read_heads(config)
    chunks = heads.num_key_value_heads
    if ".mtp." in module.name or (config.get("hybrid_layer_pattern") or [])[layer : layer + 1] == [1]:
        heads = _read_heads(config, "swa_")
    keys = heads.num_key_value_heads // chunks
    queries = heads.num_attention_heads // chunks
    sizes = queries * heads.head_dim, keys * heads.head_dim, keys * (heads.v_head_dim or heads.head_dim)
    height = sum(sizes)
    if codes.shape[0] != chunks * height:
        raise QmoeError(f"{codes.name}: expected {chunks} chunks of {height} rows, found {codes}")

    # Some files have one grid over the whole matrix instead. vLLM tells them apart in the same way.
    if scale.shape[0] == chunks * (blocks := math.ceil(height / 128)):
        cuts = [
            {"weight": codes[at * height : (at + 1) * height], _SCALE: scale[at * blocks : (at + 1) * blocks]}
            for at in range(chunks)
        ]
        places = [(dialect.describe_expert(Module(module.name, module.parts | cut)), 0) for cut in cuts]
    else:
        places = [(dialect.describe_expert(module), at * height) for at in range(chunks)]
    weights: dict[str, StoredWeight] = {}
    for index, letter in enumerate("qkv"):
        name, first = module.name.replace("qkv_proj", f"{letter}_proj"), sum(sizes[:index])
        rows = [(matrix, range(top + first, top + first + sizes[index])) for matrix, top in places]
        weights[name] = _Gathered(name, [StoredRows(name, matrix, run) for matrix, run in rows])
    return weights
