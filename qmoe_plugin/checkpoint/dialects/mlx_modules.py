"""Modules that mlx-lm or mlx-vlm join, regroup or leave out. Rows are cut as views, with their scales."""

import torch

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.families import Family
from qmoe_plugin.checkpoint.modules import Module
from qmoe_plugin.checkpoint.raw import RawTensor


def without_shared_expert(module: Module, config: Config) -> list[Module]:
    """MiniMax M3's shared expert may be stacked after the routed ones."""
    count, weight = config.get("num_local_experts"), module.parts.get("weight")
    if ".switch_mlp." not in module.name or not isinstance(count, int) or not config.get("n_shared_experts"):
        return [module]
    if not weight or any(part.shape[:1] != (count + 1,) for part in module.parts.values()):
        return [module]
    shared = module.name.replace(".switch_mlp.", ".shared_experts.")
    return [
        Module(name, {suffix: part[index] for suffix, part in module.parts.items()})
        for name, index in ((module.name, slice(count)), (shared, count))
    ]


def unfused(module: Module, family: Family, config: Config) -> list[Module]:
    """The modules that this one holds in a float checkpoint."""
    block, _, last = module.name.rpartition(".")
    if not (weight := module.parts.get("weight")) or ".switch_mlp" in block or not weight.shape:
        return [module]
    if last == "wo_a" and len(weight.shape) == 3:  # DeepSeek V4's has an axis for its groups of heads.
        flat = {suffix: part.view(lambda x: x.flatten(0, -2)) for suffix, part in module.parts.items()}
        return [Module(module.name, flat)]
    if last not in family.mlx_fused:
        return [module]
    keys, height = family.mlx_fused[last], weight.shape[0]
    given = {name: _size(config, key) for name, key in keys.items() if key}
    share, spare = divmod(height - sum(given.values()), len(keys) - len(given))
    if share < 1 or spare:
        raise QmoeError(f"{weight.name} has {height} rows, which do not make up {', '.join(keys)}")
    parts, start = [], 0
    for name in keys:
        rows = slice(start, start := start + given.get(name, share))
        cut = {suffix: x[rows] if x.shape[:1] == (height,) else x for suffix, x in module.parts.items()}
        parts.append(Module(f"{block}.{name}", cut))
    return parts


def _size(config: Config, key: str) -> int:
    """Older configs nest the settings of linear attention."""
    nested = config.get("linear_attn_config")
    size = config.get(key) or (nested.get(key.removeprefix("linear_")) if isinstance(nested, dict) else None)
    if not isinstance(size, int) or size < 1:
        raise QmoeError(f"in config.json, `{key}` must be a whole number above 0, found {size!r:.40}")
    return size


def dropped_biases(modules: list[Module], family: Family) -> list[Module]:
    """Zeros for each routing bias that MLX left out, as it routes without one."""
    if not family.mlx_dropped:
        return []
    names, added = {module.name for module in modules}, []
    for module in modules:
        if module.name.endswith(".mlp.gate") and (router := module.parts.get("weight")):
            name = f"{module.name.removesuffix('gate')}{family.mlx_dropped}"
            owner, _, suffix = name.rpartition(".")
            if owner not in names:
                zeros = torch.zeros(1, *router.shape[:1], device="cpu")
                added.append(Module(owner, {suffix: RawTensor(name, zeros)}))
    return added
