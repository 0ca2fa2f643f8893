"""Whether a model's experts go behind a cache, and building them there a few at a time."""

import functools
import hashlib
import logging
import re
import shutil
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

import qmoe_kernels
from qmoe_kernels import QmoeError
from qmoe_kernels.backends import default_backend
from qmoe_kernels.cache_folder import cache_folder
from qmoe_kernels.offload.cache import ExpertCache, Kind, bytes_of
from qmoe_kernels.offload.disk.cache import DiskCache
from qmoe_kernels.offload.disk.foresight import Foresight
from qmoe_kernels.offload.shelf import BankSource, Run, Traffic, UnlikeRuns, place_of
from qmoe_layers import ExpertBank
from qmoe_plugin.checkpoint import Checkpoint
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.stored import StoredWeight, values_of
from qmoe_plugin.loading.builder import Builder, Share
from qmoe_plugin.sizes import megabytes

logger = logging.getLogger("qmoe")

_RUN_BYTES = 16 << 20
"""How much is read and packed at a time."""

_NOTES = ("gate_up_bias", "down_bias", "channels")


class Room(NamedTuple):
    """The bytes that one rank has for experts, beside the rest of its model.

    Attributes:
        most: experts that take no more can be resident.
        budget: what a cache may take instead, which leaves more for serving.
        host: the host memory that a GPU's store may take.
    """

    most: int
    budget: int
    host: int


@dataclass(frozen=True)
class Wish:
    """What the user asked for: a `budget`, or `to_free` that many bytes of a GPU, or neither.

    `option` spells the setting for a message, with `SIZE` for its value. `ranks` share the budget.
    """

    option: str
    budget: int | None = None
    to_free: int = 0
    ranks: int = 1

    def spelled(self, budget: int) -> str:
        """For that many bytes on each rank, rounded up."""
        total = budget * self.ranks
        return self.option.replace(
            "SIZE", f"{-(-total // 10**6)}MB" if total > 10**7 else f"{-(-total // 1000)}kB"
        )


class Offload:
    """Builds layers behind `cache`, except those named in `resident`. `freed` is the fast memory saved."""

    def __init__(self, cache: ExpertCache, resident: set[str], freed: int, reason: str) -> None:
        self.cache, self.resident, self.freed, self._reason = cache, resident, freed, reason
        self._routers: dict[str, StoredWeight] = {}

    def _banks(self, builder: Builder, share: Share) -> list[ExpertBank]:
        if share.stored.name in self.resident:
            return builder.banks(share)
        name = _file_name(builder, share)
        try:
            stored = self.cache.store(name, lambda: _in_runs(builder, share))
        except UnlikeRuns:
            stored = self.cache.store(name, lambda: _at_once(builder, share))
        banks = []
        for (*gate_up, down), notes in stored:
            first, second, channels = (notes[x].to(builder.device) if x in notes else None for x in _NOTES)
            members, activations = notes["members"].tolist(), builder.quantize_activations
            banks.append(ExpertBank(gate_up, down, first, second, members, activations, channels))
            if (router := self._routers.get(share.stored.name)) is not None:
                rows = values_of(router.read())[[share.placement[place] for place in members]]
                place_of(down)[0].foresight = Foresight(rows)
        return banks

    def building(self, checkpoint: Checkpoint, builder: Builder) -> Builder:
        """The builder for one load. On a reload, other weights get files with no name, which do not last."""
        if isinstance(self.cache, DiskCache):
            self._routers = {} if self.cache.shelves else _routers(checkpoint)
            if self.cache.source != _source(checkpoint):
                self.cache.source = None
        return replace(builder, offload=self._banks)

    def open(self) -> None:
        """Once every layer is built."""
        cache = self.cache
        cache.open()
        (fast, slow), shelves = cache.tiers, cache.shelves
        slots, experts = sum(shelf.slots for shelf in shelves), sum(shelf.experts for shelf in shelves)
        message = (
            f"{self._reason}{megabytes(sum(x.experts * x.expert_bytes for x in shelves))} of experts are in "
            f"{cache.folder if isinstance(cache, DiskCache) else slow}, behind {megabytes(cache.nbytes)} of "
            f"{fast} with slots for {slots:,} of the {experts:,}"
        )
        if self.resident:
            message += (
                f". {len(self.resident)} layers stay whole in {fast}, since the host has no room for them"
            )
        logger.log(logging.WARNING if self._reason else logging.INFO, "qmoe: %s", message)


def describe_traffic(traffic: Traffic) -> str:
    return (
        f"expert cache hit rate {traffic.hit_rate:.1%} ({traffic.hits:,} hits, {traffic.misses:,} misses), "
        f"{megabytes(traffic.bytes_moved)} moved"
    )


def plan_offload(
    checkpoint: Checkpoint, builder: Builder, shares: Sequence[Share], wish: Wish, room: Room
) -> Offload | None:
    """None if the experts are to be resident. It reads one expert of each format, at most."""
    shares, backend = [share for share in shares if share], default_backend(builder.device)
    total, reason = sum(map(builder.share_bytes, shares)), ""
    unasked = wish.budget is None and not wish.to_free
    if not shares or (total <= room.most if unasked else total <= (wish.budget or 0) // wish.ranks):
        return None
    tier, samples = _tier(backend), dict[Hashable, Kind]()
    layers = {share.stored.name: _kinds(builder, share, samples) for share in shares}
    packed, least = sum(map(bytes_of, layers.values())), tier.least_budget([*layers.values()])
    if unasked:
        reason = f"the experts do not fit in the {megabytes(max(room.most, 0))} that are left for them"
        if tier is DiskCache or least > room.most:
            raise QmoeError(_does_not_fit(tier, reason, total, wish, max(room.budget, least)))
        budget, reason = max(room.budget, least), f"{reason}, so they are offloaded: "
    elif wish.budget is None:
        budget = max(packed - wish.to_free, least)
    elif (budget := wish.budget // wish.ranks) < (least := min(least, total)):
        raise QmoeError(
            f"a budget of {megabytes(wish.budget)} for experts is too small for one step; "
            f"the least that works is {wish.spelled(least)}"
        )
    if budget >= packed:
        return None
    if tier is DiskCache:
        if budget > room.most:
            raise QmoeError(
                f"the budget for experts is more than the {megabytes(max(room.most, 0) * wish.ranks)} of RAM "
                f"that are left for them; try {wish.spelled(max(room.budget, least))}"
            )
        cache = DiskCache(builder.device, budget, _folder(checkpoint), _source(checkpoint))
        _check_disk(cache, {_file_name(builder, x): bytes_of(layers[x.stored.name]) for x in shares})
        return Offload(cache, set(), packed - budget, reason)
    resident = _leave_on_device(layers, budget - least, room.host)
    cache_budget = budget - sum(bytes_of(layers[name]) for name in resident)
    return Offload(tier(builder.device, cache_budget), resident, packed - budget, reason)


def _tier(backend: str) -> type[ExpertCache]:
    if backend == "triton":
        from qmoe_kernels.offload.pinned.cache import PinnedCache

        return PinnedCache
    if backend != "cpu":
        raise QmoeError(f"the experts would have to be offloaded, which the {backend} back end cannot do")
    return DiskCache


def _does_not_fit(tier: type[ExpertCache], reason: str, total: int, wish: Wish, budget: int) -> str:
    if tier is not DiskCache:
        return f"{reason}, even one layer at a time; use a smaller recipe, more GPUs, or the CPU"
    return (
        f"{reason} in RAM: they take {megabytes(total)}. With {wish.spelled(budget)}, qmoe writes them to "
        f"{cache_folder() / 'experts'} and keeps that much of them in RAM. A budget of their whole size "
        "loads them regardless"
    )


def _leave_on_device(layers: dict[str, list[Kind]], spare: int, host: int) -> set[str]:
    """The fewest last layers without which the others fit in the `host`. They may take the `spare` budget."""
    sizes, resident = {name: bytes_of(layer) for name, layer in layers.items()}, set()
    while (stored := sum(sizes.values())) > host:
        name, size = sizes.popitem()
        if (spare := spare - size) < 0 or not sizes:
            raise QmoeError(
                f"{megabytes(stored)} of experts must be in host memory, but {megabytes(max(host, 0))} are "
                "free; use a smaller recipe, or run on the CPU, which can keep experts on disk"
            )
        resident.add(name)
    return resident


def _check_disk(cache: DiskCache, sizes: dict[str, int]) -> None:
    """A file that is there is either used or replaced."""
    needed = sum(
        size for name, size in sizes.items() if not (cache.source and (cache.folder / name).exists())
    )
    free = shutil.disk_usage(
        next(path for path in (cache.folder, *cache.folder.parents) if path.exists())
    ).free
    if needed > free:
        raise QmoeError(
            f"the experts need {megabytes(needed)} in {cache.folder}, but {megabytes(free)} are free. "
            "Make room there, or set QMOE_CACHE_DIR"
        )


def _routers(checkpoint: Checkpoint) -> dict[str, StoredWeight]:
    """By the name of its experts, each router that is one matrix on their input."""
    found = {}
    routers = [weight for name, weight in checkpoint.weights.items() if role_of(name) is Role.ROUTER]
    for name, stored in checkpoint.experts.items():
        block, shape = name.removesuffix("experts"), (len(stored.up.weights), stored.up.weights[0].shape[1])
        for router in routers:
            if router.name.startswith(block) and router.shape == shape:
                found[name] = router
    return found


def _run_of(bank: ExpertBank) -> Run:
    notes = {name: tensor.detach() for name in _NOTES if (tensor := getattr(bank, name)) is not None}
    gate_up, down = bank.weights
    return Run([*gate_up, down], notes | {"members": torch.tensor(bank.members, device="cpu")})


def _at_once(builder: Builder, share: Share) -> list[BankSource]:
    return [
        BankSource(len(bank.members), len(share.placement), [_run_of(bank)]) for bank in builder.banks(share)
    ]


def _in_runs(builder: Builder, share: Share) -> list[BankSource]:
    """If every run is one bank, and all are alike, they add up to the bank that the whole would be."""
    count = len(share.places)
    if (step := max(count * _RUN_BYTES // builder.share_bytes(share), 1)) >= count:
        return _at_once(builder, share)

    def runs() -> Iterator[Run]:
        for first in range(0, count, step):
            bank, *others = builder.banks(replace(share, places=share.places[first : first + step]))
            if others:
                raise UnlikeRuns
            yield _run_of(bank)

    return [BankSource(count, len(share.placement), runs())]


def _kinds(builder: Builder, share: Share, samples: dict[Hashable, Kind]) -> list[Kind]:
    counts: Counter[Hashable] = Counter()
    for place in share.places:
        weights = [(part.weights[share.placement[place]], part.name) for part in share.stored.projections]
        traits = (
            (builder.scheme_of(x, name), x.input_scheme, x.shape, x.nbytes, x.act_order)
            for x, name in weights
        )
        counts[key := (share.channels, *traits)] += 1
        if key not in samples:
            samples[key] = Kind(_run_of(builder.banks(replace(share, places=[place]))[0]).weights, 1)
    return [Kind(samples[key].sample, count) for key, count in counts.items()]


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _plain(name: str) -> str:
    """Names come from the checkpoint."""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII).lstrip(".")[-100:]


def _file_name(builder: Builder, share: Share) -> str:
    """It differs for each way to lay a layer out."""
    schemes = [builder.scheme_of(x, part.name) for part in share.stored.projections for x in part.weights]
    numbers = list(share.places), list(share.placement), share.channels
    layout = share.stored.name, schemes, builder.dtype, builder.quantize_activations, numbers
    return f"{_plain(share.stored.name)}-{_digest(layout)}"


def _folder(checkpoint: Checkpoint) -> Path:
    if checkpoint.folder is None:
        return cache_folder() / "experts"
    path = checkpoint.folder.resolve()
    name = path.parents[1].name if path.parent.name == "snapshots" else path.name
    return cache_folder() / "experts" / f"{_plain(name)}-{_digest(path)}"


@functools.cache
def _code_digest() -> str:
    """Of all that decides a packed expert's bytes."""
    here, code = Path(__file__).parent, hashlib.sha256()
    for folder in (Path(qmoe_kernels.__file__).parent, here.with_name("checkpoint"), here):
        for path in sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".h", ".cpp")):
            code.update(path.read_bytes())
    return code.hexdigest()


def _source(checkpoint: Checkpoint) -> str | None:
    if checkpoint.folder is None:
        return None
    return _digest(checkpoint.folder.resolve(), checkpoint.identity, _code_digest())
