"""Between a tensor's name on disk and its name in a transformers model, by transformers' own tables."""

import re
from collections.abc import Container, Mapping

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    apply_converters,
    apply_renamings,
)

from qmoe_plugin.models.conversions import Conversion, Stored


class Names:
    """The renamings and converters of one model. A module that is not a transformers model has none."""

    def __init__(self, model: nn.Module) -> None:
        known = isinstance(model, PreTrainedModel)
        transforms = get_model_conversion_mapping(model, add_legacy=False) if known else []
        self._model, self._prefix = model, f"{getattr(model, 'base_model_prefix', '')}."
        self._renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
        self._converters = [x for x in transforms if isinstance(x, WeightConverter)]
        self._inverses = [
            x.reverse_transform() for x in reversed(self._renamings) if not isinstance(x, PrefixChange)
        ]
        self._rearrangers = [x for x in self._converters if not _handles_experts(x)]

    def in_model(self, name: str, slots: Container[str]) -> str | None:
        """Which of `slots` a stored tensor fills, or has a share in."""
        converted = apply_converters(apply_renamings(name, self._renamings), self._converters)[0]
        return self.slot(converted, slots) or self.slot(name, slots)

    def slot(self, key: str, slots: Container[str]) -> str | None:
        """The slot of this name, give or take a prefix."""
        keys = key, key.removeprefix(self._prefix), self._prefix + key, key.replace("language_model.", "", 1)
        return next((key for key in keys if key in slots), None)

    def conversions(self, stored: Mapping[str, Stored], slots: Container[str]) -> list[Conversion]:
        """What transformers would split, join or permute as it loads these tensors."""
        renamed = (
            {name: apply_renamings(name, self._renamings) for name in stored} if self._rearrangers else {}
        )
        found = _grouped(renamed, stored, self._rearrangers)
        return [conversion for conversion in found if self.slot(conversion.target, slots)]

    def on_disk(self, name: str) -> str:
        return apply_renamings(name, self._inverses)

    def all_on_disk(self, held: Mapping[str, Stored]) -> dict[str, Stored]:
        """A model's tensors as transformers would save them."""
        reverse = [x.reverse_transform() for x in reversed(self._rearrangers)]
        results = dict(held)
        for conversion in _grouped({name: name for name in held}, held, reverse):
            for name in conversion.sources:
                del results[name]
            results |= conversion.results(self._model)
        return {self.on_disk(name): stored for name, stored in results.items()}


def _handles_experts(converter: WeightConverter) -> bool:
    """qmoe reads routed experts by itself, whatever their layout."""
    stacks = any(isinstance(operation, MergeModulelist) for operation in converter.operations)
    return stacks or any(
        re.search(r"(?<!_)experts\W+(gate_up|up|down)_proj$", x) for x in converter.target_patterns
    )


def _grouped(
    keys: Mapping[str, str], stored: Mapping[str, Stored], converters: list[WeightConverter]
) -> list[Conversion]:
    """`keys` gives, for the name of each stored tensor, the one that the converters see."""
    groups: dict[str, Conversion] = {}
    for name, key in keys.items():
        for converter in converters:
            target, pattern = converter.rename_source_key(key)
            if pattern is not None:
                groups.setdefault(target, Conversion(converter, target)).sources[name] = pattern, stored[name]
                break
    return list(groups.values())
