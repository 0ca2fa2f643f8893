"""A checkpoint as a transformers model, with the caller's layers in it. Importing this needs transformers."""

from qmoe_plugin.models.build import Layers, build_model, swap_layers
from qmoe_plugin.models.empty import default_dtype, empty_model
from qmoe_plugin.models.placement import Placement, place

__all__ = ["Layers", "Placement", "build_model", "default_dtype", "empty_model", "place", "swap_layers"]
