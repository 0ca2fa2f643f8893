"""Float weights -> `QuantizedTensor`."""

from qmoe_kernels.quantizers.driver import quantize
from qmoe_kernels.quantizers.feedback import InputMoments

__all__ = ["InputMoments", "quantize"]
