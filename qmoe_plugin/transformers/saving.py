"""`save_pretrained` that loses nothing, and writes qmoe's layers in a format that other engines read too."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from transformers.utils.hub import convert_file_size_to_int

from qmoe_kernels import QmoeError
from qmoe_layers import WeightModule
from qmoe_plugin.checkpoint.config import explained
from qmoe_plugin.checkpoint.pruning import pruning_of
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.files import SHARD_BYTES, check_shard_size, write_config, write_weights
from qmoe_plugin.checkpoint.writers.formats import choose_writer, first_that_holds, writers_for
from qmoe_plugin.checkpoint.writers.replacing import replacing
from qmoe_plugin.models.compat import has_adapter
from qmoe_plugin.transformers.contents import contents_of, unused_of, with_decoded

_HARMLESS = {"safe_serialization": True, "state_dict": None, "push_to_hub": False}
"""Options of transformers' own method, at the values that ask for nothing more."""

_BESIDE = ("variant", "push_to_hub", "distributed_checkpoint")
"""Options with which transformers' own method must be given the real folder."""


def _writer_of(model: Any, format: str | None) -> Writer:
    """As in `qmoe convert`, an embedding is in float if the format's readers and the recipe leave it so."""
    contents = contents_of(model)
    plain = with_decoded(contents, getattr(model, "_qmoe_unstated", ()))
    kinds = writers_for(format, contents.schemes)
    return first_that_holds(kinds, lambda kind: kind(contents if kind.has_embeddings else plain))


class SavesQuantized:
    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        *,
        format: str | None = None,
        **options: Any,
    ) -> None:
        """Replace the folder's checkpoint in one step. Projections' codes and unused tensors are unchanged.

        `format` is `compressed-tensors`, `mlx` or `fp8`; by default, the most widely read that fits.
        """
        folder, stock_save = Path(save_directory), super().save_pretrained  # type: ignore[misc]
        if has_adapter(self):  # transformers then saves only the adapter.
            return stock_save(save_directory, is_main_process, **options)
        is_quantized = any(isinstance(module, WeightModule) for module in self.modules())
        if not is_quantized and not pruning_of(unused_of(self).config):
            pieces = choose_writer(unused_of(self)).pieces()
            unused = {name: tensor for piece in pieces for name, tensor in piece.read().items()}
            given = options.get("state_dict")
            options["state_dict"] = unused | (self.state_dict() if given is None else given)
            is_replaced = self.should_save_on_this_rank(is_main_process) and not any(
                map(options.get, _BESIDE)
            )
            with replacing(folder) if is_replaced else nullcontext(folder) as new:
                return stock_save(new, is_main_process, **options)

        with explained("max_shard_size is not a size"):
            shard_bytes = convert_file_size_to_int(options.pop("max_shard_size", SHARD_BYTES))
        check_shard_size(shard_bytes)
        for name, value in options.items():
            if name not in _HARMLESS or value is not _HARMLESS[name]:
                raise QmoeError(f"save_pretrained does not take `{name}` for a quantized model")
        if is_main_process:
            writer = _writer_of(self, format)
            with replacing(folder) as new:
                if self.can_generate():
                    self.generation_config.save_pretrained(new)
                indexed = any(not path.name.startswith("model") for path in folder.glob("*.safetensors"))
                write_weights(new, writer, shard_bytes, indexed=indexed)
                write_config(new, writer)
        return None
