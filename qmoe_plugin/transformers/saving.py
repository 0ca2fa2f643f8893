"""`save_pretrained` that loses nothing, and writes qmoe's layers in a format that other engines read too."""

import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from transformers.utils.hub import convert_file_size_to_int

from qmoe_kernels import QmoeError
from qmoe_layers import WeightModule
from qmoe_plugin.checkpoint.config import RECIPE_FILE, explained
from qmoe_plugin.checkpoint.folder import read_headers
from qmoe_plugin.checkpoint.pruning import pruning_of
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.files import (
    SHARD_BYTES,
    check_shard_size,
    write_config,
    write_text,
    write_weights,
)
from qmoe_plugin.checkpoint.writers.formats import choose_writer
from qmoe_plugin.checkpoint.writers.replacing import replacing
from qmoe_plugin.convert.card import CARD, PLAIN_ROUNDING, card_text
from qmoe_plugin.models.compat import has_adapter
from qmoe_plugin.transformers.contents import contents_of, unused_of
from qmoe_plugin.transformers.origin import Origin

_HARMLESS = {"safe_serialization": True, "state_dict": None, "push_to_hub": False}
"""Options of transformers' own method, at the values that ask for nothing more."""

_BESIDE = ("variant", "push_to_hub", "distributed_checkpoint")
"""Options with which transformers' own method must be given the real folder."""


def _describe(new: Path, folder: Path, writer: Writer, origin: Origin, model: Any) -> None:
    """Write the recipe, and a card above the one that the folder or else the source has."""
    nbytes = sum(tensor.nbytes for tensor in read_headers(new).tensors.values())
    name = model.name_or_path
    source = folder if (folder / CARD).is_file() or origin.folder is None else origin.folder
    is_on_hub = (
        origin.folder is not None and origin.folder.parent.name == "snapshots" and not Path(name).exists()
    )
    method = PLAIN_ROUNDING if origin.recipe else None
    title = name if is_on_hub else origin.folder.resolve().name if origin.folder else type(model).__name__
    write_text(new / CARD, card_text(writer, nbytes, source, name if is_on_hub else None, method, title))
    if origin.recipe:
        write_text(new / RECIPE_FILE, origin.recipe.to_yaml())
    elif origin.folder and (origin.folder / RECIPE_FILE).is_file():
        shutil.copyfile(origin.folder / RECIPE_FILE, new / RECIPE_FILE)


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
            origin = getattr(self, "_qmoe_origin", Origin())  # The pickles of earlier releases have none.
            writer = origin.writer(contents_of(self), format)
            with replacing(folder) as new:
                if self.can_generate():
                    self.generation_config.save_pretrained(new)
                indexed = any(not path.name.startswith("model") for path in folder.glob("*.safetensors"))
                write_weights(new, writer, shard_bytes, indexed=indexed)
                _describe(new, folder, writer, origin, self)
                write_config(new, writer)
        return None
