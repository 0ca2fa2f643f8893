"""From headers alone: what each weight of a checkpoint becomes, and in which format."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.codes import E2M1_MAX, E4M3_MAX
from qmoe_kernels.schemes import (
    AFFINE_GROUPS,
    FLOAT,
    FP8_CHANNEL,
    FP8_TENSOR,
    NVFP4,
    Element,
    ScaleCode,
    Shift,
    fp8_block,
)
from qmoe_plugin.checkpoint import Checkpoint, StoredWeight
from qmoe_plugin.checkpoint.contents import Contents
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.formats import first_that_holds, writers_for
from qmoe_plugin.convert.planned import PlannedWeight, Rounding, keeps_codes
from qmoe_plugin.loading.fused import fused_groups
from qmoe_plugin.loading.recipe import Recipe, scheme_in


@dataclass(frozen=True)
class Options:
    """How to convert.

    Attributes:
        format: None picks the most widely read one that holds the recipe.
        activations: whether to declare quantized activations. None keeps a source's declaration, and
            makes a dynamic one for new FP8 weights.
        search: False gives plain rounding.
    """

    format: str | None = None
    activations: bool | None = None
    search: bool = True
    device: str = "cpu"


def planned_weights(writer: Writer) -> list[PlannedWeight]:
    return [cast(PlannedWeight, weight) for weight in writer.contents.matrices()]


def plan(checkpoint: Checkpoint, recipe: Recipe | None, options: Options) -> Writer:
    """A writer whose weights are `PlannedWeight`s. With no recipe, each keeps its scheme."""
    schemes = set(recipe.stated(checkpoint.modules()).values()) if recipe else checkpoint.schemes

    def build(kind: type[Writer]) -> Writer:
        return kind(Planner(checkpoint, kind, options).contents(recipe))

    writer = first_that_holds(writers_for(options.format, schemes), build)
    if not writer.quantized:
        raise QmoeError(
            f"the recipe leaves every weight in float{' in this format' * bool(schemes - {FLOAT})}"
            if recipe
            else "the source is not quantized, so give --recipe, --size or --bits"
        )
    if options.activations and not any(weight.input_scheme for weight in writer.quantized):
        raise QmoeError("--activations is for FP8 and FP4 schemes, in the compressed-tensors or fp8 format")
    return writer


class Planner:
    """Plans a checkpoint's weights for one format."""

    def __init__(self, checkpoint: Contents, kind: type[Writer], options: Options) -> None:
        self.source, self._options, self._writer = checkpoint, options, kind(checkpoint)
        device, dtype = torch.device(options.device), self._writer.dtype
        self._rounding = Rounding(device, dtype, kind.fp8_scale_dtype or dtype, options.search)
        self._fused = fused_groups(checkpoint)

    def contents(self, recipe: Recipe | None) -> Contents:
        modules = self.source.modules()
        stated, general = (recipe.stated(modules), recipe.resolve(modules)) if recipe else ({}, {})

        def choose(module: str, source: StoredWeight) -> PlannedWeight:
            if scheme := scheme_in(stated, module, source):
                return self.fit(source, scheme)
            kept = self.fit(source, source.scheme)
            if not recipe or (not kept.scheme.is_float and self.holds(kept)):
                return kept
            return self.fit(source, general[module] if self._writer.has_embeddings else FLOAT)

        return self.source.map(choose)

    def holds(self, weight: PlannedWeight) -> bool:
        return weight.scheme.is_float or self._writer.refusal(weight) is None

    def fit(self, source: StoredWeight, scheme: Scheme) -> PlannedWeight:
        """In that scheme; or, if the format has it but not for this module, in smaller groups or float."""
        if self._writer.integer_shift is Shift.OFFSET and scheme.element is Element.UINT:
            scheme = replace(scheme, shift=Shift.OFFSET)
        wanted = self.weight(source, scheme)
        if not scheme.is_float and self._writer.scheme_refusal(wanted):
            return wanted
        return next(filter(self.holds, (self.weight(source, other) for other in _fallbacks(scheme))))

    def weight(self, source: StoredWeight, scheme: Scheme) -> PlannedWeight:
        carried = keeps_codes(source.scheme, scheme) and not source.act_order
        fused, peak = self._fused[source.name], None
        if scheme == NVFP4 and not self._writer.has_tensor_scales:
            # This peak makes the scale 1, which it already is in the format's own files.
            is_own = isinstance(self.source, Checkpoint) and self.source.dialect == self._writer.name
            carried &= is_own or source.name not in self.source.weights
            peak = E2M1_MAX * E4M3_MAX
        return PlannedWeight(
            source, scheme, self._input_scheme(source, scheme, carried), carried, self._rounding, fused, peak
        )

    def _input_scheme(self, source: StoredWeight, scheme: Scheme, carried: bool) -> Scheme | None:
        wanted = self._options.activations
        if not self._writer.has_activations or wanted is False or scheme.is_float:
            return None
        if carried and (source.input_scheme or not wanted):
            return source.input_scheme
        if role_of(source.name) is not Role.PROJECTION or scheme.element is Element.UINT:
            return None
        if scheme.element is Element.E2M1:
            return scheme if wanted else None
        if scheme.scale_code is ScaleCode.FLOAT:
            return fp8_block(1, scheme.block_k)
        return FP8_CHANNEL if scheme == FP8_TENSOR and not wanted else scheme


def _fallbacks(scheme: Scheme) -> Iterator[Scheme]:
    yield scheme
    if scheme.element is Element.UINT:
        yield from (replace(scheme, block_k=size) for size in AFFINE_GROUPS[::-1] if size < scheme.block_k)
    yield FLOAT
