"""After loading, run every kernel variant that a weight can reach, and compare it with the reference.

Nothing then compiles while serving, and a miscompiled kernel is an error, never a wrong token. Each check
runs once for each kind of weight. Back ends that are compiled ahead of time check a small stand-in.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qmoe_kernels.backends import OFFLOADED
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.packed import PackedWeight
from qmoe_kernels.protocol.options import is_batch_invariant
from qmoe_kernels.selfcheck.adapted import AdaptedMoeTrial
from qmoe_kernels.selfcheck.bounds import agrees
from qmoe_kernels.selfcheck.trials import (
    EmbeddingTrial,
    MaskedMoeTrial,
    MatmulTrial,
    MoeTrial,
    Trial,
    random_values,
)

__all__ = [
    "AdaptedMoeTrial",
    "EmbeddingTrial",
    "MaskedMoeTrial",
    "MatmulTrial",
    "MoeTrial",
    "Trial",
    "agrees",
    "check",
    "check_embedding",
    "check_matmul",
    "check_moe",
    "random_values",
]

_checked: set[Hashable] = set()


def _key(trial: Trial) -> Hashable:
    """Shapes count only where they choose among compiled variants."""
    kinds = [
        (weight.key if trial.compiles else replace(weight.spec, shape=()), weight.device)
        for weight in trial.weights
    ]
    return trial.op, *kinds, trial.settings, is_batch_invariant()


def check(trials: Iterable[Trial], tune_seconds: float | None = 0) -> list[str]:
    """Check each kind of trial once. On a GPU, also tune for that long; for `None`, for the default time.

    What earlier tuning chose is used either way. Returns the faults of kernels that others stand in for.
    """
    due: dict[Hashable, Trial] = {}
    sizes: Counter[Hashable] = Counter()
    for trial in trials:
        key, weights = _key(trial), trial.weights
        done = key in _checked and (tune_seconds == 0 or (key, tune_seconds) in _checked)
        if not done and not any(0 in weight.shape or weight.device.type == "meta" for weight in weights):
            if key not in due or not trial.tunable:
                due[key] = trial
            sizes[key] += sum(weight.nbytes for weight in weights)
    if not due:
        return []
    device = next(iter(due.values())).weights[0].device
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        dropped = _run([due[key] for key, _ in sizes.most_common()], tune_seconds)
    _checked.update(due, [(key, tune_seconds) for key in due])
    return dropped


@contextmanager
def _asking_for_a_report(way_around: str) -> Iterator[None]:
    try:
        yield
    except QmoeError as error:
        raise QmoeError(f"{error}; please report it with the output of `qmoe doctor`. {way_around}") from None


def _run(trials: list[Any], tune_seconds: float | None) -> list[str]:
    """Each kind of experts behind a GPU's cache is checked and tuned as resident, and then compared."""
    cached = [trial for trial in trials if trial.compiles and trial.weights[-1].spec.backend in OFFLOADED]
    turns = 1 + len(cached)
    dropped = _run_resident([trial for trial in trials if trial not in cached], tune_seconds, turns)
    for trial in cached:
        from qmoe_kernels.selfcheck.offloaded import check_same_bits, resident_twin

        dropped += _run_resident([twin := resident_twin(trial)], tune_seconds, turns)
        with _asking_for_a_report("A budget with room for every expert avoids the cache"):
            check_same_bits(trial, twin)
    return dropped


def _run_resident(trials: list[Trial], tune_seconds: float | None, turns: int) -> list[str]:
    subjects: list[Any] = []
    for trial in trials:
        if not trial.compiles:
            trial = trial.small()
        elif trial.problem is not None:
            subjects.append(trial)
            continue
        with _asking_for_a_report("QMOE_BACKEND=reference avoids the kernel"):
            for tokens in trial.token_counts():
                trial.verify(tokens)
    if not subjects:
        return []
    from qmoe_kernels.triton.tuning.search import Tuner, allowed_seconds

    if tune_seconds is None:
        tune_seconds = allowed_seconds() if subjects[0].problem.device.type == "cuda" else 0
    return Tuner(tune_seconds / turns).run(subjects)


def check_matmul(
    weight: PackedWeight, dtype: torch.dtype, bias: Tensor | None = None, *, tune_seconds: float | None = 0
) -> None:
    """`matmul` on activations of `dtype`, for any number of tokens."""
    check([MatmulTrial(weight, dtype, bias)], tune_seconds)


def check_embedding(weight: PackedWeight, dtype: torch.dtype) -> None:
    """`embedding` with results of `dtype`."""
    check([EmbeddingTrial(weight, dtype)])


def check_moe(
    gate_up: Sequence[PackedWeight],
    down: PackedWeight,
    top_k: int,
    dtype: torch.dtype,
    *,
    tune_seconds: float | None = 0,
    **options: Any,
) -> None:
    """`fused_moe` with those keywords, for any number of tokens."""
    check([MoeTrial(gate_up, down, top_k, dtype, **options)] * (top_k > 0), tune_seconds)
