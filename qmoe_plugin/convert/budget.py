"""Choosing a scheme for each module, so that a model fits a size with the least loss."""

import glob
import heapq
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.schemes import AFFINE_BITS, AFFINE_GROUPS, FLOAT, Element, Shift, affine
from qmoe_plugin.checkpoint import Checkpoint
from qmoe_plugin.checkpoint.config import text_config
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.writers.base import Writer, natural_order
from qmoe_plugin.checkpoint.writers.formats import WRITERS
from qmoe_plugin.convert.plan import Options, Planner, plan
from qmoe_plugin.loading.recipe import Recipe

_BYTES_AROUND_A_MATRIX = 800
"""At most, for its tensors' entries in a header, the index and the config, and for its smallest tensors."""


def tensor_bytes(writer: Writer) -> int:
    return sum(piece.nbytes for piece in writer.pieces())


@dataclass(frozen=True)
class Group:
    """Modules that get one scheme, and their size in each that they may get."""

    modules: list[str]
    sizes: dict[Scheme, int]


class Budget:
    """The choices that a size leaves open. Building one refuses a size that cannot be met.

    `size` is that of the whole folder, of which `other_files` is taken. `bits` counts every tensor.
    Whatever `recipe` names keeps its scheme, and the recipe's default says which integer schemes to use.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe | None,
        options: Options,
        size: int | None,
        bits: float | None,
        other_files: int,
    ) -> None:
        usual = WRITERS[options.format].integer_shift if options.format else Shift.OFFSET
        if usual is None:
            raise QmoeError(
                f"a budget chooses among integer schemes, which the {options.format} format cannot hold"
            )
        recipe = recipe or Recipe(affine(4, 64, usual))
        if recipe.default.element is not Element.UINT:
            raise QmoeError(
                f"a budget chooses among integer schemes, but the recipe's default is {recipe.default}"
            )
        self.first_plan = writer = plan(checkpoint, recipe, options)
        self.options = replace(options, format=writer.name)
        self._planner, self._recipe = Planner(checkpoint, type(writer), options), recipe
        self._planned = writer.contents.modules()
        self.modules, self.dtype = checkpoint.modules(), writer.dtype
        self.groups = self._groups(writer)

        open_now = sum(
            w.nbytes for group in self.groups for name in group.modules for w in self._planned[name]
        )
        fixed, count = tensor_bytes(writer) - open_now, writer.contents.parameter_count
        least = fixed + sum(min(group.sizes.values()) for group in self.groups)
        entries = len(writer.pieces()) + len(self.modules)
        around = other_files + _BYTES_AROUND_A_MATRIX * entries
        allowed = math.floor(bits * count / 8) if bits is not None else (size or 0) - around
        if allowed < least:
            raise QmoeError(
                f"the budget cannot be met: with every weight that it may choose at {AFFINE_BITS[0]} bits, "
                f"the checkpoint takes {math.ceil((least + around) / 1e4) / 100:,}MB, "
                f"or {math.ceil(800 * least / count) / 100} bits for each weight"
            )
        self._room = min(allowed - fixed, sum(max(group.sizes.values()) for group in self.groups))
        self.nbytes = fixed + self._room

    def _groups(self, writer: Writer) -> list[Group]:
        shift = Shift.OFFSET if writer.integer_shift is Shift.OFFSET else self._recipe.default.shift
        pinned, members = self._recipe.matched(self.modules), defaultdict(list)
        tied = text_config(writer.contents.config).get("tie_word_embeddings")
        for name in (name for name in self.modules if name not in pinned):
            if role_of(name) is Role.PROJECTION:
                # Gate and up run as one matrix, which is fastest in one scheme.
                members[re.sub(r"\.(gate|up)_proj$", "", name)].append(name)
            elif role_of(name) is Role.EMBEDDING and writer.has_embeddings and not self._recipe.embeddings:
                members["" if tied else name].append(name)
        ladder = [affine(bits, size, shift) for bits in AFFINE_BITS for size in AFFINE_GROUPS]
        return [
            Group(names, self._sizes(names, ladder) or self._sizes(names, [FLOAT]))
            for names in members.values()
        ]

    def _sizes(self, names: list[str], schemes: list[Scheme]) -> dict[Scheme, int]:
        """In each of the schemes that the format can hold these modules in."""
        sizes = {}
        for scheme in schemes:
            firsts = {name: self._planner.weight(self.modules[name][0], scheme) for name in names}
            if all(map(self._planner.holds, firsts.values())):
                sizes[scheme] = sum(first.nbytes * len(self.modules[name]) for name, first in firsts.items())
        return sizes

    def choose(
        self, sensitivity: Mapping[str, float], errors: Mapping[str, Mapping[Scheme, float]]
    ) -> Recipe:
        """The recipe of least summed `sensitivity * error`. An unmeasured module counts as typical."""
        typical = statistics.median(sensitivity.values())
        losses = [
            {
                scheme: sum(sensitivity.get(name, typical) * errors[name][scheme] for name in group.modules)
                for scheme in group.sizes
            }
            for group in self.groups
        ]
        picked = allocate([group.sizes for group in self.groups], losses, self._room)
        schemes = self._recipe.matched(self.modules)
        schemes |= {
            name: scheme for group, scheme in zip(self.groups, picked, strict=True) for name in group.modules
        }
        projections = Counter(scheme for name, scheme in schemes.items() if role_of(name) is Role.PROJECTION)
        default = projections.most_common(1)[0][0] if projections else self._recipe.default
        named = [name for name in schemes if schemes[name] != default or role_of(name) is not Role.PROJECTION]
        patterns = {glob.escape(name): schemes[name] for name in sorted(named, key=natural_order)}
        return Recipe(default, self._recipe.embeddings, patterns)


def allocate(
    sizes: Sequence[Mapping[Scheme, int]], losses: Sequence[Mapping[Scheme, float]], room: int
) -> list[Scheme]:
    """Start each group at its smallest, then keep taking the upgrade that fits and gains most for a byte."""
    picked = [min(options, key=options.__getitem__) for options in sizes]
    room -= sum(options[scheme] for options, scheme in zip(sizes, picked, strict=True))
    offers: list[tuple[float, int, int, Scheme]] = []

    def offer(group: int) -> None:
        size, loss = sizes[group][picked[group]], losses[group][picked[group]]
        upgrades = [
            ((losses[group][scheme] - loss) / max(larger - size, 1), group, larger - size, scheme)
            for scheme, larger in sizes[group].items()
            if losses[group][scheme] < loss and larger - size <= room
        ]
        if upgrades:
            heapq.heappush(offers, min(upgrades, key=lambda upgrade: upgrade[0]))

    for group in range(len(sizes)):
        offer(group)
    while offers:
        _, group, extra, scheme = heapq.heappop(offers)
        if extra <= room:
            picked[group], room = scheme, room - extra
        offer(group)
    return picked
