"""What a checkpoint holds and whether it would load, from its headers."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch

from qmoe_kernels import QmoeError, Scheme, pack, quantize
from qmoe_plugin.checkpoint.contents import Contents
from qmoe_plugin.checkpoint.reader import Checkpoint, open_checkpoint
from qmoe_plugin.checkpoint.stored import StoredWeight
from qmoe_plugin.evaluate.footprint import Fit, Footprint, Forecast, footprint_of, serving_device
from qmoe_plugin.evaluate.offloaded import OffloadedSpeed, offloaded_speed
from qmoe_plugin.evaluate.speed import decode_rate
from qmoe_plugin.models.fit import match_with_model, pattern_of


@dataclass(frozen=True)
class Group:
    """Matrices of one scheme and shape whose names differ only in their numbers."""

    modules: str
    count: int
    shape: tuple[int, int]
    scheme: str
    activations: str | None
    bits_per_weight: float
    bytes: int
    kernel: str


@dataclass
class Summary:
    """`problems` would stop the load. `notes` say what could not be checked."""

    model: str
    device: str
    model_type: str | None = None
    dialect: str | None = None
    parameters: int = 0
    bytes: int = 0
    bits_per_weight: float = 0.0
    footprint: Footprint | None = None
    fit: Fit | None = None
    tokens_per_second: float | None = None
    offloaded: OffloadedSpeed | None = None
    groups: list[Group] = field(default_factory=list)
    recipes: list[Forecast] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def summarize(
    path_or_id: str,
    revision: str | None = None,
    forecasts: Callable[[Checkpoint, Footprint], list[Forecast]] | None = None,
    budget: int | None = None,
    converted: Callable[[Checkpoint], Contents] | None = None,
) -> Summary:
    """A `budget` is for the experts of the checkpoint, or of what it would be once `converted`."""
    device = serving_device()
    summary = Summary(path_or_id, str(device))
    try:
        checkpoint = open_checkpoint(path_or_id, revision, headers_only=True)
        summary.model_type, summary.dialect = checkpoint.config.get("model_type"), checkpoint.dialect
        summary.groups = list(_groups(checkpoint, device))
        summary.parameters, summary.bytes = checkpoint.parameter_count, checkpoint.nbytes
        summary.bits_per_weight = _bits(summary.bytes, summary.parameters)
        summary.problems, summary.notes = match_with_model(checkpoint)
        summary.footprint = footprint_of(checkpoint)
        summary.fit = summary.footprint.fit(summary.bytes)
        summary.tokens_per_second = None if summary.problems else decode_rate(checkpoint)
        if forecasts and not summary.problems:
            summary.recipes = forecasts(checkpoint, summary.footprint)
        fits = summary.recipes[0].fit.fits if converted and summary.recipes else summary.fit.fits
        if not summary.problems and (budget is not None or not fits):
            summary.offloaded = offloaded_speed(converted(checkpoint) if converted else checkpoint, budget)
    except QmoeError as error:
        summary.problems.append(str(error))
    return summary


def _bits(nbytes: int, parameters: int) -> float:
    return round(8 * nbytes / max(parameters, 1), 3)


def _groups(checkpoint: Checkpoint, device: torch.device) -> Iterator[Group]:
    alike: dict[tuple, list[StoredWeight]] = defaultdict(list)
    for weight in checkpoint.matrices():
        pattern, is_routed = pattern_of(weight.name), weight.name not in checkpoint.weights
        alike[pattern, weight.shape, weight.scheme, weight.input_scheme, is_routed].append(weight)
    for (pattern, shape, scheme, inputs, is_routed), members in sorted(alike.items(), key=lambda x: x[0][0]):
        nbytes = sum(weight.nbytes for weight in members)
        yield Group(
            modules=pattern,
            count=len(members),
            shape=shape,
            scheme=scheme.name,
            activations=inputs and inputs.name,
            bits_per_weight=_bits(nbytes, len(members) * math.prod(shape)),
            bytes=nbytes,
            kernel=_kernel(scheme, inputs, is_routed, device),
        )


@functools.cache
def _kernel(scheme: Scheme, inputs: Scheme | None, is_routed: bool, device: torch.device) -> str:
    """What the back end chooses for a small weight of these schemes."""
    if scheme.is_float and not is_routed:
        return "torch"
    sample = quantize(torch.zeros((1, 128, 256) if is_routed else (128, 256), dtype=torch.bfloat16), scheme)
    return pack(replace(sample, input_scheme=inputs).to(device)).kernel
