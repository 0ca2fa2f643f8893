"""What a conversion wrote."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from qmoe_kernels.schemes import Shift
from qmoe_plugin.checkpoint.folder import read_headers
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.convert.planned import PlannedWeight
from qmoe_plugin.loading.recipe import Recipe


@dataclass(frozen=True)
class Converted:
    """`weights` counts them by scheme, and `notes` says what a user would not expect."""

    format: str
    nbytes: int
    bits_per_weight: float
    weights: dict[str, int]
    notes: list[str]


def summarize(recipe: Recipe | None, writer: Writer, out: Path, notes: list[str]) -> Converted:
    counts: Counter[str] = Counter()
    changes: dict[str, list[str]] = {}
    stated = recipe.stated(writer.contents.modules()) if recipe else {}
    for module, weights in writer.contents.modules().items():
        for weight in cast(list[PlannedWeight], weights):
            counts[weight.scheme.name] += math.prod(weight.shape)
            old, new = weight.source.scheme, weight.scheme
            if stated.get(module, new) != new:
                change = f"{writer.name} cannot hold them in {stated[module]}, so they are in {new}"
            elif not old.is_float and weight.is_rounded:
                change = f"they were quantized a second time, from {old} to {new}"
            elif weight.carried and (old.shift, new.shift) == (Shift.ZERO_POINT, Shift.OFFSET):
                change = "their codes are the source's, and their zero points were rounded to float offsets"
            else:
                continue
            changes.setdefault(change, []).append(weight.name)
    changed = [f"{len(names)} matrices, such as {names[0]}: {change}" for change, names in changes.items()]
    nbytes = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    bits = 8 * sum(x.nbytes for x in read_headers(out).tensors.values()) / writer.contents.parameter_count
    return Converted(writer.name, nbytes, bits, dict(counts.most_common()), notes + changed)
