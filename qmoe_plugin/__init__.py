"""qmoe: quantized Mixture-of-Experts models. Names load on first use, so importing this is cheap."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qmoe_kernels import QmoeError, QuantizedTensor, quantize
    from qmoe_plugin.transformers import QmoeConfig, from_pretrained, quantize_model

__all__ = ["QmoeConfig", "QmoeError", "QuantizedTensor", "from_pretrained", "quantize", "quantize_model"]


def __getattr__(name: str) -> Any:
    if name in ("QmoeConfig", "from_pretrained", "quantize_model"):
        return getattr(importlib.import_module("qmoe_plugin.transformers"), name)
    if name in __all__:
        return getattr(importlib.import_module("qmoe_kernels"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
