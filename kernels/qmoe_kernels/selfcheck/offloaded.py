"""The check of experts behind a GPU's cache: its kernels against the plain policy, and its results."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.offload.pinned.backend import PROMPT_ROWS, over
from qmoe_kernels.offload.pinned.cache import PinnedCache
from qmoe_kernels.offload.pinned.shelf import PinnedShelf
from qmoe_kernels.offload.policy import Policy
from qmoe_kernels.offload.shelf import BankSource, Run, place_of, row_bytes
from qmoe_kernels.packed import pack
from qmoe_kernels.selfcheck.trials import PROBES, MoeTrial, random_values
from qmoe_kernels.triton.passes.caching import EVERY_EXPERT, IN_PLACE, LEARN, PIECE

_BANKS = 6
_WIDTHS = (PIECE // 2 + 8, 5)
"""In bfloat16, a row of two pieces, and one that is no multiple of 16 bytes."""


def sample_cache(
    device: torch.device, experts: int, slots: int, widths: Sequence[int] = _WIDTHS
) -> PinnedCache:
    """Banks of random bytes with about that many slots each, and two transit areas."""
    cache = PinnedCache(device, 0)
    for number in range(_BANKS):
        values = (random_values((experts, 1, width), torch.bfloat16, device, number) for width in widths)
        bank = BankSource(experts, experts, [Run([pack(each, "triton") for each in values], {})])
        cache.store(str(number), lambda bank=bank: [bank])  # type: ignore[misc]
    shelf = cache.shelves[0]
    cache.budget = 2 * shelf.bytes_for(experts) + _BANKS * (shelf.padding + slots * shelf.expert_bytes)
    cache.open()
    return cache


def _holds(
    shelf: PinnedShelf, stacks: list[list[torch.Tensor]], rows: torch.Tensor, experts: torch.Tensor
) -> bool:
    pairs = (pair for part in zip(stacks, shelf.stored, strict=True) for pair in zip(*part, strict=True))
    return not len(rows) or all(
        torch.equal(row_bytes(x)[rows].cpu(), row_bytes(y)[experts]) for x, y in pairs
    )


def check_cache(device: torch.device, experts: int, steps: int = 48, seed: int = 0) -> None:
    """Seeded random routings of every size, in three banks, of which two share a transit area."""
    with closing(sample_cache(device, experts, experts // 2)) as cache:
        _compare_with_policy(cache, steps, np.random.default_rng(seed))


def _compare_with_policy(cache: PinnedCache, steps: int, random: np.random.Generator) -> None:
    device, experts = cache.device, cache.shelves[0].experts
    models = {shelf: Policy(experts, shelf.slots) for shelf in cache.shelves[:3]}
    odds, expected = random.dirichlet(np.ones(experts + 2)), np.zeros(2, int)
    for step in range(steps):
        shelf = cache.shelves[random.integers(3)]
        model, few = models[shelf], step % 4 < 2 and shelf.slots > 0
        ids = (
            random.choice(experts + 2, random.integers(1, 1 + (shelf.slots if few else 3 * experts)), p=odds)
            - 1
        )
        flags = LEARN | (IN_PLACE if few else EVERY_EXPERT * (step % 8 == 3))
        wanted = np.isin(np.arange(experts), ids) | bool(flags & EVERY_EXPERT)
        expected += (wanted & model.held).sum(), (wanted & ~model.held).sum()
        model.step(wanted, few)
        with cache.serving():
            given = torch.from_numpy(ids).to(device, torch.int64 if step % 3 else torch.int32)
            renumbered = cache.bring(shelf, given, flags)
            if flags & EVERY_EXPERT:
                cache.send_ahead(shelf)
        cache.finish()
        (scores, places, _), ids = shelf.tables.state.cpu(), given.cpu().long()
        held, needed = (torch.from_numpy(marks.nonzero()[0]) for marks in (model.held, wanted))
        faults = {
            "chooses other experts than its policy": scores.tolist() != model.scores.tolist()
            or (places >= 0).tolist() != model.held.tolist(),
            "miscounts": list(cache.traffic[:2]) != expected.tolist(),
            "fills a slot wrongly": not _holds(shelf, shelf.in_slots, places[held].long(), held),
            "gathers wrongly": not few and not _holds(shelf, shelf.in_transit, needed, needed),
            "renumbers wrongly": few
            and renumbered.tolist() != [int(places[x]) if 0 <= x < experts else x for x in ids.tolist()],
        }
        if fault := next((name for name, found in faults.items() if found), None):
            raise QmoeError(f"the cache of {experts} experts {fault} at step {step}")


@torch.inference_mode()
def resident_twin(trial: MoeTrial) -> MoeTrial:
    """The same on resident weights. They borrow the transit area, so the cache must be idle meanwhile."""
    shelf = place_of(trial.down)[0]
    shelf.cache.finish()
    shelf.tables.present.fill_(-1)
    for stacks, stored in zip(shelf.in_transit, shelf.stored, strict=True):
        for stack, values in zip(stacks, stored, strict=True):
            stack.copy_(values)
    *gate_up, down = (over(weight, shelf.in_transit) for weight in trial.weights)
    return replace(trial, gate_up=gate_up, down=down)


def check_same_bits(trial: MoeTrial, twin: MoeTrial) -> None:
    """In the slots, in transit and as a prompt, each with misses and then with hits."""
    shelf = place_of(trial.down)[0]
    on_gpu, prompt = shelf.cache.device.type == "cuda", PROMPT_ROWS * shelf.layer_experts // trial.top_k + 1
    check_cache(shelf.cache.device, shelf.experts, 48 if on_gpu else 4)
    counts = sorted({min(tokens, twin.most_tokens) for tokens in (1, PROBES, prompt)})
    if twin.problem is None:
        # Other batches may need kernels that serving never does.
        counts = [twin.token_counts()[0], twin.token_counts()[-1] if on_gpu else 1]
    expected = [twin.batch(tokens)().view(torch.uint8) for tokens in counts]
    with torch.inference_mode():
        shelf.places.transit.zero_()
    for tokens, bits in zip(counts, expected, strict=True):
        if not all(torch.equal(trial.batch(tokens)().view(torch.uint8), bits) for _ in range(2)):
            raise QmoeError(f"offloaded experts give other results than resident ones for {tokens} tokens")
    shelf.cache.finish()
