"""MiMo V2's fused FP8 `qkv_proj`, read as the `q_proj`, `k_proj` and `v_proj` of a float checkpoint.

It is stored as `num_key_value_heads` chunks [Q | K | V], one for each rank that it was quantized on. Each
chunk has its own grid of blocks. In any other format the matrix is a plain [Q | K | V].
"""

import math
import re
from dataclasses import replace

import torch

from qmoe_kernels import QmoeError, QuantizedTensor
from qmoe_kernels.shards import join_rows
from qmoe_plugin.checkpoint.config import MAX_SIZE, Config, check_count, text_config
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.families import family_of
from qmoe_plugin.checkpoint.matrix import DerivedWeight, StoredRows, take_part
from qmoe_plugin.checkpoint.modules import Module
from qmoe_plugin.checkpoint.stored import StoredWeight

_FUSED = re.compile(r".*layers\.(\d+)\.self_attn\.qkv_proj")
_SCALE = "weight_scale_inv"


def _head_sizes(config: Config, prefix: str = "") -> list[int]:
    """The numbers of query heads and of key heads, and the sizes of a key's head and of a value's."""
    keys = [prefix + key for key in ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")]
    if config.get(keys[3]) is None:
        keys[3] = keys[2]
    for key in keys:
        check_count(f"`{key}` in config.json", config.get(key), 1, MAX_SIZE)
    return [int(config[key]) for key in keys]


def _gathered(name: str, parts: list[StoredRows]) -> DerivedWeight:
    """One projection's rows from each chunk."""

    def read(rows: range | None, columns: range | None) -> QuantizedTensor:
        (weight,) = join_rows([part.read(None, columns) for part in parts])
        return take_part(weight, rows, None)

    first, heights = parts[0], [part.shape[0] for part in parts]
    scheme = replace(first.scheme, block_n=math.gcd(*(part.scheme.block_n for part in parts), *heights[:-1]))
    nbytes = sum(part.nbytes for part in parts)
    return DerivedWeight(name, (sum(heights), first.shape[1]), scheme, first.input_scheme, nbytes, read)


def split_fused_qkv(
    modules: list[Module], dialect: Dialect, config: Config
) -> tuple[list[Module], dict[str, StoredWeight]]:
    """The other modules, and the weights that the fused ones hold."""
    if not family_of(config).chunked_qkv:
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
    chunks = _head_sizes(config)[1]
    slides = ".mtp." in module.name or (config.get("hybrid_layer_pattern") or [])[layer : layer + 1] == [1]
    queries, keys, key_size, value_size = _head_sizes(config, "swa_" if slides else "")
    sizes = queries // chunks * key_size, keys // chunks * key_size, keys // chunks * value_size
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
        weights[name] = _gathered(name, [StoredRows(name, matrix, run) for matrix, run in rows])
    return weights
