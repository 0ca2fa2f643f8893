"""transformers models with qmoe's layers in them."""

from qmoe_plugin.transformers.loading import from_pretrained
from qmoe_plugin.transformers.quantizing import quantize_model
from qmoe_plugin.transformers.registry import QmoeConfig

__all__ = ["QmoeConfig", "from_pretrained", "quantize_model"]
