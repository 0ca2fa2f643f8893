"""What a conversion wrote."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import cast

from qmoe_kernels.schemes import Shift
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.guard import misreading
from qmoe_plugin.convert.planned import PlannedWeight
from qmoe_plugin.loading.recipe import Recipe, scheme_in


@dataclass(frozen=True)
class Converted:
    """`nbytes` is the whole folder's. `weights` counts them by scheme, and `notes` are surprises."""

    format: str
    nbytes: int
    bits_per_weight: float
    weights: dict[str, int]
    notes: list[str]
    tensor_bytes: int
    warning: str | None = None


def weights_by_scheme(writer: Writer) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for weight in writer.contents.matrices():
        counts[weight.scheme.name] += math.prod(weight.shape)
    return dict(counts.most_common())


def summarize(
    recipe: Recipe | None, writer: Writer, tensor_bytes: int, folder_bytes: int, notes: list[str]
) -> Converted:
    changes: dict[str, list[str]] = {}
    stated = recipe.stated(writer.contents.modules()) if recipe else {}
    for module, weights in writer.contents.modules().items():
        for weight in cast(list[PlannedWeight], weights):
            old, new = weight.source.scheme, weight.scheme
            if (wanted := scheme_in(stated, module, weight) or new) != new:
                change = f"{writer.name} cannot hold them in {wanted}, so they are in {new}"
            elif not old.is_float and weight.is_rounded:
                change = f"they were quantized a second time, from {old} to {new}"
            elif weight.carried and (old.shift, new.shift) == (Shift.ZERO_POINT, Shift.OFFSET):
                change = "their codes are the source's, and their zero points were rounded to float offsets"
            else:
                continue
            changes.setdefault(change, []).append(weight.name)
    changed = [f"{len(names)} matrices, such as {names[0]}: {change}" for change, names in changes.items()]
    fault = misreading(writer.contents) if writer.name != "mlx" else None
    warning = fault and f"Note: stock transformers will refuse it, as it would {fault}"
    bits, counts = 8 * tensor_bytes / writer.contents.parameter_count, weights_by_scheme(writer)
    return Converted(writer.name, folder_bytes, bits, counts, notes + changed, tensor_bytes, warning)
