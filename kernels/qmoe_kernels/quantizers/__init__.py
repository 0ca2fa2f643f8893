"""Float weights -> `QuantizedTensor`."""

from qmoe_kernels.quantizers.driver import quantize

__all__ = ["quantize"]
