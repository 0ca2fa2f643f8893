"""`save_pretrained` for models with qmoe's layers, in a format that other engines read too."""

import os
from typing import Any, TypeVar

from torch import nn
from transformers.utils.hub import convert_file_size_to_int

from qmoe_kernels import QmoeError
from qmoe_layers import WeightModule
from qmoe_plugin.checkpoint.skeleton.grafts import graft
from qmoe_plugin.checkpoint.writers import save_checkpoint
from qmoe_plugin.checkpoint.writers.files import SHARD_BYTES
from qmoe_plugin.transformers.contents import contents_of

Model = TypeVar("Model", bound=nn.Module)

_HARMLESS = {"safe_serialization": True, "state_dict": None, "push_to_hub": False}
"""Options of transformers' own method, at the values that ask for nothing more."""


class SavesQuantized:
    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        *,
        format: str | None = None,
        max_shard_size: int | str = SHARD_BYTES,
        **options: Any,
    ) -> None:
        """Write the model's codes and scales unchanged.

        `format` is `compressed-tensors`, `mlx` or `fp8`; by default, the most widely read that fits.
        """
        if getattr(self, "_hf_peft_config_loaded", False):  # transformers then saves only the adapter.
            return super().save_pretrained(save_directory, is_main_process, **options)  # type: ignore[misc]
        for name, value in options.items():
            if name not in _HARMLESS or value is not _HARMLESS[name]:
                raise QmoeError(f"save_pretrained does not take `{name}` for a quantized model")
        if is_main_process:
            shard_bytes = convert_file_size_to_int(max_shard_size)
            save_checkpoint(save_directory, contents_of(self), format, shard_bytes)
            if self.can_generate():
                self.generation_config.save_pretrained(save_directory)
        return None


def make_saveable(model: Model) -> Model:
    holds_ours = any(isinstance(module, WeightModule) for module in model.modules())
    return graft(model, SavesQuantized) if holds_ours else model
