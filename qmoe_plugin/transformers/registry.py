"""`QmoeConfig`: qmoe in transformers' registry of quantizers.

transformers finds the files and builds the model on the meta device. Its loader, which would stack each
layer's experts in float, is shown an empty model. qmoe's then reads one matrix at a time.
"""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qmoe_kernels import QmoeError, Scheme
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.checkpoint.folder import SINGLE_FILE, read_index
from qmoe_plugin.loading.recipe import Recipe, load_recipe
from qmoe_plugin.models.compat import hide_from_loader
from qmoe_plugin.sizes import as_bytes
from qmoe_plugin.transformers.loading import as_dtype, load_into, one_device

_METHOD = "qmoe"


@register_quantization_config(_METHOD)
class QmoeConfig(QuantizationConfigMixin):
    """A `quantization_config` that quantizes a float checkpoint as transformers loads it.

    `recipe`, `quantize_activations` and `expert_memory` are as for `qmoe.from_pretrained`.
    """

    def __init__(
        self,
        recipe: Recipe | Scheme | str | os.PathLike[str],
        *,
        quantize_activations: bool | None = None,
        expert_memory: int | str | None = None,
        quant_method: Any = _METHOD,
    ) -> None:
        load_recipe(recipe)  # A bad one is refused before any download.
        self.recipe, self.quantize_activations, self.quant_method = recipe, quantize_activations, quant_method
        self.expert_memory = None if expert_memory is None else as_bytes(expert_memory, "expert_memory")

    def to_dict(self) -> dict[str, Any]:
        recipe = self.recipe.to_yaml() if isinstance(self.recipe, Recipe) else str(self.recipe)
        return vars(self) | {"recipe": recipe}


@register_quantizer(_METHOD)
class QmoeQuantizer(HfQuantizer):
    quantization_config: QmoeConfig

    def update_device_map(self, device_map: Any) -> dict[str, Any] | None:
        self._device = one_device(device_map)
        return None if device_map is None else {"": self._device}

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        self._dtype = as_dtype(dtype) or dtype
        return dtype

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        files = [Path(name) for name in kwargs.get("checkpoint_files") or ()]
        names = {file.name for file in files}
        if not files or not names <= {SINGLE_FILE, *read_index(files[0].parent).values()}:
            raise QmoeError(
                f"QmoeConfig reads {SINGLE_FILE} or its shards, not {min(names, default='a state dict')}; "
                "load the model without it, and call `qmoe.quantize_model`"
            )
        self._checkpoint = open_checkpoint(files[0].parent)
        self._restore = hide_from_loader(model)

    def postprocess_model(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        """The model becomes what `qmoe.from_pretrained` gives, which casts, trains and saves itself."""
        self.remove_quantization_config(model)
        self._restore()
        config = self.quantization_config
        options = self._dtype, self._device, config.quantize_activations, config.expert_memory
        return load_into(model, self._checkpoint, load_recipe(config.recipe), *options)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True
