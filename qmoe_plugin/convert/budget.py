"""Choosing a scheme for each module or expert, so that a model fits a size with the least loss."""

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
from qmoe_plugin.checkpoint import Checkpoint, StoredWeight
from qmoe_plugin.checkpoint.config import text_config
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.writers.base import Writer, natural_order
from qmoe_plugin.checkpoint.writers.formats import WRITERS
from qmoe_plugin.convert.plan import Options, Planner, plan
from qmoe_plugin.loading.recipe import Modules, Recipe, scheme_in

_BYTES_AROUND_A_MATRIX = 800
"""At most, for its tensors' entries in a header, the index and the config, and for its smallest tensors."""

_MOST_SINGLE_EXPERTS = 16384
"""With more, a layer's experts get one scheme, since the recipe would outgrow its limit."""

_DRAWN = 0.3
_EXPERTS_ON_OTHER_TEXT = 1.4
"""Experts hold what is particular to a text, and their calibration carries over less than attention's."""

_TRIAL_ERROR = 0.01
_NO_ERROR = 1e-12

Errors = Mapping[str, Mapping[Scheme, float]]


def tensor_bytes(writer: Writer) -> int:
    return sum(piece.nbytes for piece in writer.pieces())


@dataclass(frozen=True)
class Group:
    """Matrices that get one scheme, by module, and their size in each scheme that they may get.

    If they are one expert's, `expert` is its block and its number.
    """

    members: dict[str, list[StoredWeight]]
    sizes: dict[Scheme, int]
    expert: tuple[str, int] | None = None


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
        self.modules, self.dtype = checkpoint.modules(), writer.dtype
        self._known_sizes: dict[tuple[str, Scheme], int] = {}
        self.groups = self._groups(writer)

        chosen = {x.name for group in self.groups for weights in group.members.values() for x in weights}
        open_now = sum(weight.nbytes for weight in writer.contents.matrices() if weight.name in chosen)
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
        pinned, tied = (
            self._recipe.matched(self.modules),
            text_config(writer.contents.config).get("tie_word_embeddings"),
        )
        experts = sum(len(layer.down.weights) for layer in writer.contents.experts.values())
        singly = writer.has_mixed_experts and 0 < experts <= _MOST_SINGLE_EXPERTS
        # The readers that refuse a quantized embedding refuse mixed experts too.
        has_embeddings = (writer.has_embeddings or singly) and not self._recipe.embeddings
        members: dict[str | tuple[str, int], dict[str, list[StoredWeight]]] = defaultdict(dict)
        for name, weights in self.modules.items():
            key: str | tuple[str, int]
            for number, weight in enumerate(weights):
                if role_of(name) is Role.EMBEDDING and has_embeddings:
                    key = "" if tied else name
                elif role_of(name) is not Role.PROJECTION:
                    break
                elif singly and weight.name != name:
                    key = name.rpartition(".")[0], number
                else:  # Gate and up run as one matrix, which is fastest in one scheme.
                    key = re.sub(r"\.(gate|up)_proj$", "", name)
                if not scheme_in(pinned, name, weight):
                    members[key].setdefault(name, []).append(weight)
        ladder, groups = [affine(bits, size, shift) for bits in AFFINE_BITS for size in AFFINE_GROUPS], []
        for key, held in members.items():
            sizes = self._sizes(held, ladder) or self._sizes(held, [FLOAT])
            if isinstance(key, tuple):  # Each scheme in a layer is one more call, so one group size will do.
                widest = max(scheme.block_k for scheme in sizes)
                sizes = {scheme: size for scheme, size in sizes.items() if scheme.block_k == widest}
            groups.append(Group(held, sizes, key if isinstance(key, tuple) else None))
        return groups

    def _sizes(self, members: Modules, schemes: list[Scheme]) -> dict[Scheme, int]:
        """In each of the schemes that the format can hold these matrices in."""
        sizes = {}
        for scheme in schemes:
            if all(each := [self._size(name, scheme) for name in members]):
                sizes[scheme] = sum(size * len(x) for size, x in zip(each, members.values(), strict=True))
        return sizes

    def _size(self, module: str, scheme: Scheme) -> int:
        """Of one of a module's matrices, or 0 if the format cannot hold it."""
        if (module, scheme) not in self._known_sizes:
            planned = self._planner.weight(self.modules[module][0], scheme)
            self._known_sizes[module, scheme] = planned.nbytes if self._planner.holds(planned) else 0
        return self._known_sizes[module, scheme]

    @property
    def open_modules(self) -> dict[str, list[Scheme]]:
        """The modules that have a choice, and their schemes."""
        schemes: dict[str, dict[Scheme, int]] = defaultdict(dict)
        for group in self.groups:
            for name in group.members:
                schemes[name] |= group.sizes
        return {name: list(found) for name, found in schemes.items()}

    def trial(self, errors: Errors) -> Recipe:
        """The recipe whose losses `choose` needs. `errors` are `open_modules`' relative squared ones."""
        return self._recipe_of([_trial_scheme(group, errors) for group in self.groups])

    def choose(self, trial_losses: Mapping[str, float], errors: Errors) -> Recipe:
        """The recipe of least summed loss, where a matrix's loss is in proportion to its squared error."""
        expected, losses = _on_other_text(trial_losses, {name: self.modules[name] for name in errors}), []
        for group in self.groups:
            tried = _trial_scheme(group, errors)
            rates = {
                name: sum(expected[weight.name] for weight in weights) / max(errors[name][tried], _NO_ERROR)
                for name, weights in group.members.items()
            }
            losses.append({to: sum(rates[name] * errors[name][to] for name in rates) for to in group.sizes})
        return self._recipe_of(allocate([group.sizes for group in self.groups], losses, self._room))

    def _recipe_of(self, picked: Sequence[Scheme]) -> Recipe:
        """The user's patterns, then those for single experts, then those for modules."""
        votes: dict[str, Counter[Scheme]] = defaultdict(Counter)
        for group, scheme in zip(self.groups, picked, strict=True):
            for name in group.members:
                votes[name][scheme] += 1
        schemes = {name: votes[name].most_common(1)[0][0] for name in sorted(votes, key=natural_order)}
        units: dict[tuple[str, Scheme], str] = defaultdict(str)
        for group, scheme in zip(self.groups, picked, strict=True):
            if group.expert and any(schemes[name] != scheme for name in group.members):
                block, number = group.expert
                units[f"{glob.escape(block)}.{number // 10 or ''}", scheme] += str(number % 10)
        singles = {f"{tens}[{digits}]": scheme for (tens, scheme), digits in units.items()}
        projections = Counter(scheme for name, scheme in schemes.items() if role_of(name) is Role.PROJECTION)
        default = projections.most_common(1)[0][0] if projections else self._recipe.default
        named = [name for name in schemes if schemes[name] != default or role_of(name) is not Role.PROJECTION]
        patterns = {**self._recipe.modules, **singles, **{glob.escape(name): schemes[name] for name in named}}
        return Recipe(default, self._recipe.embeddings, patterns)


def _on_other_text(measured: Mapping[str, float], modules: Modules) -> dict[str, float]:
    """What each matrix can be expected to lose, since other text leans on other layers and experts.

    An expert's loss is drawn toward its module's mean, and that toward the mean of such modules in all
    layers. A module that was not measured counts as typical.
    """
    means, kinds = {}, defaultdict(list)
    for name, weights in modules.items():
        if any(weight.name in measured for weight in weights):
            means[name] = statistics.fmean(measured.get(weight.name, 0.0) for weight in weights)
            kinds[re.sub(r"\d+", "", name)].append(means[name])
    typical, expected = statistics.median(means.values() or [1.0]), {}
    for name, weights in modules.items():
        usual = statistics.fmean(kinds.get(re.sub(r"\d+", "", name)) or [typical])
        mean = means.get(name, usual)
        for weight in weights:
            own = measured.get(weight.name, 0.0) / mean if mean and name in means else 1.0
            loss = (own + _DRAWN * (1 - own)) * mean ** (1 - _DRAWN) * usual**_DRAWN
            expected[weight.name] = loss * (1 if weight.name == name else _EXPERTS_ON_OTHER_TEXT)
    return expected


def _trial_scheme(group: Group, errors: Errors) -> Scheme:
    """Usually one of 4 bits. A quantized source has no error in its own scheme, which tells nothing."""
    worst = {to: max(_NO_ERROR, *(errors[name][to] for name in group.members)) for to in group.sizes}
    return min(worst, key=lambda scheme: abs(math.log(worst[scheme] / _TRIAL_ERROR)))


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
