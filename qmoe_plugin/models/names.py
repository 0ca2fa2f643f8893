"""Between a tensor's name on disk and its name in a transformers model, by transformers' own tables."""

from collections.abc import Container

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, rename_source_key

from qmoe_kernels import QmoeError


class Names:
    """The renamings of one model. A module that is not a transformers model has none."""

    def __init__(self, model: nn.Module) -> None:
        known = isinstance(model, PreTrainedModel)
        transforms = get_model_conversion_mapping(model, add_legacy=False) if known else []
        self._prefix = f"{getattr(model, 'base_model_prefix', '')}."
        self._renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
        self._converters = [x for x in transforms if isinstance(x, WeightConverter)]
        self._inverses = [
            x.reverse_transform() for x in reversed(self._renamings) if not isinstance(x, PrefixChange)
        ]

    def in_model(self, name: str, slots: Container[str], stacking: bool = False) -> str | None:
        """Which of `slots` a stored tensor fills. With `stacking`, it may be one expert's share of it."""
        converted, pattern = rename_source_key(name, self._renamings, self._converters)
        for key in (converted, name):
            for slot in (key, key.removeprefix(self._prefix), self._prefix + key, _without_tower(key)):
                if slot not in slots:
                    continue
                if pattern is not None and key == converted and not stacking:
                    raise QmoeError(f"{name}: transformers rearranges it on loading, which is not supported")
                return slot
        return None

    def on_disk(self, name: str) -> str:
        return rename_source_key(name, self._inverses, [])[0]


def _without_tower(name: str) -> str:
    return name.replace("language_model.", "", 1)
