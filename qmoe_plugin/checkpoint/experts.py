"""Routed experts, however a family or producer lays them out, as gate, up and down matrices [N, K]."""

import re
from collections.abc import Callable, Sequence

import torch

from qmoe_kernels import QmoeError
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint.config import EXPERT_COUNTS, Config, text_config
from qmoe_plugin.checkpoint.families import Family, family_of
from qmoe_plugin.checkpoint.fields import as_slice
from qmoe_plugin.checkpoint.matrix import StoredMatrix, StoredRows
from qmoe_plugin.checkpoint.modules import Module, expect
from qmoe_plugin.checkpoint.pruning import kept_experts
from qmoe_plugin.checkpoint.raw import DerivedTensor, RawTensor
from qmoe_plugin.checkpoint.stored import StoredExperts, StoredProjection, StoredTensor

_ROLES = {
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3", "fc1"), "up"),
    **dict.fromkeys(("down_proj", "w2", "fc2", "output_linear", "w2_weight"), "down"),
    **dict.fromkeys(("gate_up_proj", "input_linear", "w13_weight"), "gate_up"),
}
_PROJECTION = f"(?P<projection>{'|'.join(_ROLES)})"
_SEPARATE = re.compile(rf"(?P<block>.+?)(?:\.experts)+\.(?P<number>\d+)\.{_PROJECTION}")
_STACKED = re.compile(rf"(?P<block>.+?)(?:\.experts|\.switch_mlp|\.switch_glu)*\.{_PROJECTION}")

Describe = Callable[[Module], StoredMatrix]
Block = dict[str, dict[int | None, Module]]
"""The modules of one block's experts: by role, then by number, or under None if they are stacked."""


def split_experts(modules: Sequence[Module]) -> tuple[dict[str, Block], list[Module]]:
    """Each block's routed experts, and all other modules."""
    blocks: dict[str, Block] = {}
    others = []
    for module in modules:
        number = None
        if match := _SEPARATE.fullmatch(module.name):
            number = int(match["number"])
        elif _is_stacked(module):
            match = _STACKED.fullmatch(module.name)
        if match is None:
            others.append(module)
            continue
        members = blocks.setdefault(f"{match['block']}.experts", {}).setdefault(
            _ROLES[match["projection"]], {}
        )
        if members and (number is None or None in members or number in members):
            other = members.get(number) or next(iter(members.values()))
            raise QmoeError(f"{module.name} and {other.name} hold the same projection; expected only one")
        members[number] = module
    return blocks, others


def _is_stacked(module: Module) -> bool:
    codes = module.find("weight", "weight_packed", "blocks")
    return module.separator == "_" or (codes is not None and len(codes.shape) > 2)


def _codes(module: Module) -> RawTensor:
    codes = module.require("weight", "weight_packed", "blocks")
    if len(codes.shape) < 3 or not codes.layout.numel():
        raise QmoeError(f"{codes.name}: expected stacked experts [E, N, K], found {codes}")
    return codes


def _is_k_major(block: Block, family: Family) -> bool:
    """Whether stacked experts are [E, K, N].

    One tensor cannot tell, as it may be square, but the pair can. Stored [E, 2I, H] and [E, H, I], gate/up's
    last axis is at most down's middle one, packed or not. Stored [E, H, 2I] and [E, I, H], it is longer.
    """
    gate_up, down = (block.get(role, {}).get(None) for role in ("gate_up", "down"))
    if family.k_major and down is not None and down.separator == "_":
        return _codes(down).dtype in FLOAT_DTYPES
    if gate_up is None or down is None or gate_up.separator != "_":
        return False
    return len(_codes(gate_up).shape) == 3 and _codes(gate_up).shape[2] > _codes(down).shape[1]


def unstack(module: Module, k_major: bool = False) -> list[Module]:
    """A module for each matrix along the first axis. A tensor of one element serves them all."""
    count = _codes(module).shape[0]

    def share(part: RawTensor, number: int) -> RawTensor:
        if part.shape[:1] == (count,):
            return part[number].T if k_major and len(part.shape) == 3 else part[number]
        if part.layout.numel() == 1:
            return part
        raise QmoeError(f"{part.name}: expected a first axis of length {count}, found {part}")

    shares = ({key: share(part, number) for key, part in module.parts.items()} for number in range(count))
    return [Module(module.name, parts, module.separator) for parts in shares]


def describe_experts(name: str, block: Block, describe: Describe, config: Config) -> StoredExperts:
    """One block's experts, checked to be complete and of matching shapes."""
    kept, config = kept_experts(config, name), text_config(config)
    family = family_of(config)
    k_major = _is_k_major(block, family)
    roles = {
        role: dict(enumerate(unstack(members[None], k_major))) if None in members else members
        for role, members in block.items()
    }
    declared = [config[key] for key in EXPERT_COUNTS if isinstance(config.get(key), int)]
    count = kept or (declared[0] if declared else max(len(members) for members in roles.values()))
    projections: dict[str, StoredProjection] = {}
    for role, members in roles.items():
        modules = _in_order(members, count)
        matrices = [describe(module) for module in modules]
        interleaved = family.interleaved or modules[0].name.endswith("w13_weight")
        for part, rows in _row_ranges(role, matrices[0], interleaved).items():
            if part in projections:
                raise QmoeError(f"{name} has its {part} projection both fused and separate")
            projections[part] = _projection(name, f"{part}_proj", modules, matrices, rows)
    return _assemble(name, projections)


def _in_order(members: dict, count: int) -> list[Module]:
    last = members[max(members)]
    missing = next((number for number in range(count) if number not in members), None)
    if missing is not None and (match := _SEPARATE.fullmatch(last.name)):
        raise QmoeError(f"{last.name[: match.start('number')]}{missing}.{match['projection']} is missing")
    if len(members) != count:
        raise QmoeError(f"{last.name}: found {len(members)} experts, the config has {count}")
    return [members[number] for number in range(count)]


def _row_ranges(role: str, matrix: StoredMatrix, interleaved: bool) -> dict[str, range]:
    rows = range(matrix.shape[0])
    if role != "gate_up":
        return {role: rows}
    half, odd = divmod(len(rows), 2)
    if odd:
        raise QmoeError(f"{matrix.name} has {len(rows)} rows, which cannot be halved into gate and up")
    return {"gate": rows[::2], "up": rows[1::2]} if interleaved else {"gate": rows[:half], "up": rows[half:]}


def _projection(
    experts: str, projection: str, modules: list[Module], matrices: list[StoredMatrix], rows: range
) -> StoredProjection:
    name, first = f"{experts}.{projection}", matrices[0]
    for matrix in matrices:
        if matrix.shape != first.shape:
            raise QmoeError(f"{matrix.name} is {list(matrix.shape)}, but {first.name} is {list(first.shape)}")
    weights = [StoredRows(f"{experts}.{n}.{projection}", matrix, rows) for n, matrix in enumerate(matrices)]
    bias: StoredTensor | None = None
    if any("bias" in module.parts for module in modules):
        parts = [expect(m.require("bias"), FLOAT_DTYPES, first.shape[:1])[as_slice(rows)] for m in modules]
        shape, dtype = (len(parts), len(rows)), parts[0].dtype
        bias = DerivedTensor(f"{name}.bias", shape, dtype, lambda: torch.stack([p.read() for p in parts]))
    return StoredProjection(name, weights, bias, stored_as=modules[0].name)


def _assemble(name: str, projections: dict[str, StoredProjection]) -> StoredExperts:
    for role in ("up", "down"):
        if role not in projections:
            present = " and ".join(sorted({projection.stored_as for projection in projections.values()}))
            raise QmoeError(f"{name}.{role}_proj is missing; the block has only {present}")
    down = projections["down"]
    hidden, intermediate = down.weights[0].shape
    for projection in projections.values():
        if projection is not down and projection.weights[0].shape != (intermediate, hidden):
            raise QmoeError(
                f"{projection.stored_as} gives matrices of {list(projection.weights[0].shape)}, but "
                f"{down.stored_as} of {[hidden, intermediate]} needs {[intermediate, hidden]}"
            )
    return StoredExperts(name, projections.get("gate"), projections["up"], down)
