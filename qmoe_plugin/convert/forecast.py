"""What a conversion would write, from headers alone."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import Checkpoint
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.files import plan_shards
from qmoe_plugin.convert.budget import tensor_bytes
from qmoe_plugin.convert.plan import Options, plan
from qmoe_plugin.convert.request import CARD_BYTES, Request, check
from qmoe_plugin.convert.summary import Converted, summarize
from qmoe_plugin.evaluate.footprint import Fit, Footprint, Forecast, footprint_of
from qmoe_plugin.evaluate.speed import decode_rate
from qmoe_plugin.loading.recipe import SHIPPED, load_recipe

_USUAL_SCHEMES = ("int8-g64", "int4-g64")
_HEADER_ENTRY, _INDEX_ENTRY = 80, 55
"""The usual bytes of a tensor's entry, besides its module's name."""


@dataclass(frozen=True)
class DryRun:
    """Under a budget, `output` has the most that it may take, and there are no schemes or speed yet."""

    output: Converted
    footprint: Footprint
    fit: Fit
    tokens_per_second: float | None


def dry_run(request: Request) -> DryRun:
    """What a conversion would write, after the same checks. No weight is read or downloaded."""
    checked = check(request, fetch=False)
    writer, weights, footprint = checked.writer, checked.tensor_bytes, footprint_of(checked.checkpoint)
    others = description_bytes(writer, request.shard_bytes) + checked.companions.nbytes + CARD_BYTES // 2
    output = summarize(checked.recipe, writer, weights, weights + others, checked.notes)
    if checked.budget:
        output = replace(output, weights={}, notes=checked.notes)
    rate = None if checked.budget else decode_rate(writer.contents)
    return DryRun(output, footprint, footprint.fit(weights), rate)


def forecasts(recipe: str | None, checkpoint: Checkpoint, footprint: Footprint) -> list[Forecast]:
    """For one recipe; or with none, for the usual ones that apply to a float model, largest first."""

    def forecast(name: str) -> Forecast:
        writer = plan(checkpoint, load_recipe(name), Options())
        nbytes = tensor_bytes(writer)
        bits = round(8 * nbytes / checkpoint.parameter_count, 3)
        return Forecast(name, writer.name, nbytes, bits, footprint.fit(nbytes), decode_rate(writer.contents))

    if recipe is not None:
        return [forecast(recipe)]
    found = []
    for name in () if checkpoint.is_quantized else (*_USUAL_SCHEMES, *SHIPPED):
        with suppress(QmoeError):
            found.append(forecast(name))
    return sorted(found, key=lambda each: -each.bytes)


def description_bytes(writer: Writer, shard_bytes: int) -> int:
    """About the size of the headers, the index and the config. A quantized matrix counts as three tensors."""
    pieces, contents = writer.pieces(), writer.contents
    single = {*contents.tensors, *(name for name, weight in writer.linear_layers() if weight.scheme.is_float)}
    entries = [_HEADER_ENTRY, _INDEX_ENTRY][: len(plan_shards(pieces, shard_bytes))]
    listed = sum((len(x.name) + entry) * (1 if x.name in single else 3) for x in pieces for entry in entries)
    return listed + len(json.dumps(writer.config(), indent=2))
